#pragma once

#include <shardlib/core/dtype.hpp>

#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

namespace bench {

enum class Operation { all_gather, reduce_scatter, all_reduce, all_to_all };
inline constexpr std::array operation_names{"all_gather", "reduce_scatter", "all_reduce",
                                            "all_to_all"};

enum class Transport { shm, copy, mpi, nccl };
inline constexpr std::array transport_names{"shm", "copy", "mpi", "nccl"};

inline constexpr char const* sweep_help = R"(Times and checks collectives. Lists have commas.
  --sizes LIST       of the larger buffer, in bytes or with K, M or G  (4K,1M,64M)
  --dtypes LIST      float32, bfloat16, float16  (float32)
  --operations LIST  all_gather, reduce_scatter, all_reduce, all_to_all  (all)
  --ranks N          processes, from 1 to 128; over mpi, the launcher decides  (2)
  --transport NAME   shm; copy, which is shm with no reading in place; mpi; nccl  (shm)
  --adopted          use ordinary memory, and not the group's
  --iterations N     timed calls of each case  (by its size)
)";

struct SweepFlags {
  std::vector<std::size_t> sizes{4 << 10, 1 << 20, 64 << 20};
  std::vector<sl::DType> dtypes{sl::DType::float32};
  std::vector<Operation> operations{Operation::all_gather, Operation::reduce_scatter,
                                    Operation::all_reduce, Operation::all_to_all};
  int ranks = 2;
  Transport transport = Transport::shm;
  bool is_adopted = false;
  std::optional<int> iterations;

  [[nodiscard]] int iterations_for(std::size_t bytes) const {
    return iterations.value_or(bytes > (1U << 20) ? 15 : bytes > (4U << 10) ? 501 : 20'001);
  }
};

inline std::size_t number_from(char const* flag, std::string_view text, std::size_t most) {
  std::size_t value = 0;
  char const* const stop = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
  std::string_view const unit = text.substr(stop - text.data());
  std::size_t const power = unit.empty() ? 0 : 1 + std::string_view{"KMG"}.find(unit);
  bool const is_unit = unit.empty() || (unit.size() == 1 && power > 0);
  if (is_unit && value >= 1 && value <= most >> 10 * power) return value << 10 * power;
  throw sl::UsageError(flag, " cannot be '", sl::printable(text), "'. Use 1 to ", most,
                       ", with K, M or G for powers of 1024.");
}

template <class Enum, class Names>
Enum choice_from(char const* flag, std::string_view text, Names const& names) {
  auto const found = std::ranges::find(names, text);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw sl::UsageError(flag, " cannot be '", sl::printable(text), "'. Use ",
                       sl::detail::join(names), '.');
}

template <class Parse>
auto list_from(std::string_view text, Parse parse) {
  std::vector<decltype(parse(text))> items;
  for (std::size_t comma = 0; comma != std::string_view::npos; text.remove_prefix(comma + 1)) {
    comma = text.find(',');
    items.push_back(parse(text.substr(0, comma)));
  }
  return items;
}

/// Nothing if it has printed the help.
inline std::optional<SweepFlags> read_sweep_flags(int argc, char** argv) {
  constexpr std::array<option, 9> known{{{"sizes", 1, nullptr, 's'},
                                         {"dtypes", 1, nullptr, 'd'},
                                         {"operations", 1, nullptr, 'o'},
                                         {"ranks", 1, nullptr, 'r'},
                                         {"transport", 1, nullptr, 't'},
                                         {"adopted", 0, nullptr, 'a'},
                                         {"iterations", 1, nullptr, 'i'},
                                         {"help", 0, nullptr, 'h'}}};
  auto const size = [](auto text) { return number_from("--sizes", text, std::size_t{1} << 36); };
  auto const dtype = [](auto text) {
    return choice_from<sl::DType>("--dtypes", text, std::array{"float32", "bfloat16", "float16"});
  };
  auto const operation = [](auto text) {
    return choice_from<Operation>("--operations", text, operation_names);
  };

  SweepFlags flags;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", known.data(), nullptr)) != -1;) {
    // clang-format off
    switch (flag) {
      case 's': flags.sizes = list_from(optarg, size); break;
      case 'd': flags.dtypes = list_from(optarg, dtype); break;
      case 'o': flags.operations = list_from(optarg, operation); break;
      case 'r': flags.ranks = int(number_from("--ranks", optarg, 128)); break;
      case 't': flags.transport = choice_from<Transport>("--transport", optarg, transport_names); break;
      case 'a': flags.is_adopted = true; break;
      case 'i': flags.iterations = int(number_from("--iterations", optarg, 1 << 24)); break;
      case 'h': std::fputs(sweep_help, stdout); return std::nullopt;
      default: throw sl::UsageError("see --help.");
    }
    // clang-format on
  }
  if (optind < argc)
    throw sl::UsageError('\'' + sl::printable(argv[optind]), "' is not a flag. See --help.");
  return flags;
}

}  // namespace bench
