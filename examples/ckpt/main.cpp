// shardlib-ckpt: looks at, checks and merges checkpoints, safetensors files and PyTorch's files.

#include <shardlib/checkpoint/merge.hpp>

#include <CLI/CLI.hpp>

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "common/exit_status.hpp"
#include "common/file_size.hpp"

namespace {

double mebibytes(std::uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

sl::TensorFiles open_all(std::string const& path) {
  return sl::TensorFiles{path, {.every_file = true}};
}

/// On a terminal, a line that is redrawn at each percent. Elsewhere, a line for each tenth.
class ProgressLine {
 public:
  explicit ProgressLine(char const* verb) : verb_{verb} {}
  ProgressLine(ProgressLine const&) = delete;
  ProgressLine& operator=(ProgressLine const&) = delete;

  ~ProgressLine() {
    if (is_terminal_) std::fputs("\r\033[K", stdout);
    std::fflush(stdout);
  }

  void operator()(std::uint64_t done, std::uint64_t total) {
    auto const percent = static_cast<int>(100 * mebibytes(done) / mebibytes(total));
    int const mark = is_terminal_ ? percent : percent / 10;
    if (std::exchange(last_mark_, mark) == mark) return;
    std::printf("%s %d%% of %.1f MiB%c", verb_, percent, mebibytes(total),
                is_terminal_ ? '\r' : '\n');
    std::fflush(stdout);
  }

 private:
  char const* verb_;
  bool is_terminal_ = ::isatty(STDOUT_FILENO) != 0;
  int last_mark_ = 0;
};

void summarise(sl::TensorFiles const& files) {
  std::uint64_t bytes = 0;
  for (sl::StoredTensor const& tensor : files.tensors())
    bytes += tensor.shape.numel() * size_of(tensor.dtype);
  std::printf("%zu tensors, %.1f MiB, in %zu file(s)", files.tensors().size(), mebibytes(bytes),
              files.file_count());
  if (files.saving_ranks() > 0)
    std::cout << "; a checkpoint saved by " << files.saving_ranks() << " rank(s)";
  std::cout << '\n';
}

void list_passed_over(sl::TensorFiles const& files) {
  for (auto const& [name, what] : files.passed_over())
    std::cout << sl::printable(name) << ": passed over (" << sl::printable(what) << ")\n";
}

void inspect(sl::TensorFiles const& files) {
  summarise(files);
  std::size_t width = 0;
  for (sl::StoredTensor const& tensor : files.tensors())
    width = std::clamp<std::size_t>(tensor.name.size(), width, 72);
  for (sl::StoredTensor const& tensor : files.tensors()) {
    std::cout << std::left << std::setw(static_cast<int>(width)) << sl::printable(tensor.name)
              << "  " << std::setw(5) << tensor.format_dtype << ' '
              << to_string(tensor.format_shape) << (tensor.per_rank ? "  per rank\n" : "\n");
  }
  for (auto const& [name, text] : files.values())
    std::cout << sl::printable(name) << " = " << sl::printable(text) << '\n';
  list_passed_over(files);
  files.verify_headers();
}

void verify(sl::TensorFiles const& files) {
  {
    ProgressLine progress{"read"};
    files.verify(std::ref(progress));
  }
  summarise(files);
  std::puts(files.saving_ranks() > 0
                ? "sound: every checksum matches"
                : "sound as far as can be told: any CRCs of PyTorch's match, but with no manifest "
                  "a changed value in safetensors, or a lost last shard, may not show");
}

struct MergeFlags {
  std::string out;
  std::string dtype;
  std::string strip_prefix;
  std::vector<std::string> drop;
  std::uint64_t max_file_bytes = sl::default_max_file_bytes;
  bool overwrites = false;
  bool dequantizes = false;
  bool keeps_values = false;
};

void merge(sl::TensorFiles const& files, MergeFlags const& flags) {
  auto const rename = [&](std::string const& name) -> std::optional<std::string> {
    auto const matches = [&](auto const& pattern) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(flags.drop, matches)) return std::nullopt;
    return name.starts_with(flags.strip_prefix) ? name.substr(flags.strip_prefix.size()) : name;
  };
  std::vector<std::string> left_out;
  {
    ProgressLine progress{"wrote"};
    sl::MergeOptions options{.rename = rename,
                             .progress = std::ref(progress),
                             .replaces_other_model = flags.overwrites,
                             .max_file_bytes = flags.max_file_bytes,
                             .dequantize = flags.dequantizes,
                             .keeps_pytorch_values = flags.keeps_values};
    if (!flags.dtype.empty()) options.dtype = sl::parse_dtype(flags.dtype);
    left_out = sl::merge(files, flags.out, options);
  }
  for (std::string const& name : left_out) std::cout << "left out " << sl::printable(name) << '\n';
  list_passed_over(files);
  std::cout << "merged into " << sl::printable(flags.out) << ": ";
  summarise(sl::TensorFiles{flags.out});
}

int run(int argc, char** argv) {
  CLI::App app{
      "Works on shardlib's checkpoints, on safetensors files, and on the files of torch.save and "
      "torch.distributed.checkpoint."};
  app.require_subcommand(1);
  std::string in;
  MergeFlags flags;
  auto* const inspecting = app.add_subcommand("inspect", "List the tensors and values");
  auto* const verifying = app.add_subcommand("verify", "Read every byte, and check it");
  auto* const merging = app.add_subcommand("merge", "Write a plain Hugging Face folder");
  inspecting->add_option("DIR", in, "A folder, or one file")->required();
  verifying->add_option("DIR", in, "A folder, or one file")->required();
  merging->add_option("IN", in, "A folder, or one file")->required();
  merging->add_option("OUT", flags.out, "The folder to write")->required();
  merging->add_option("--dtype", flags.dtype, "Cast to float32, bfloat16, float16 or float64");
  merging->add_option("--drop", flags.drop, "Leave out tensors and values, as in '*.exp_avg*'")
      ->allow_extra_args(false);
  merging->add_option("--strip-prefix", flags.strip_prefix, "Remove this from the start of names");
  merging
      ->add_option_function<std::string>(
          "--max-file-size",
          [&](std::string const& text) {
            flags.max_file_bytes = examples::parse_max_file_size(text);
          },
          examples::max_file_size_help)
      ->type_name("SIZE");
  merging->add_flag("--dequantize", flags.dequantizes, "Write block-scaled FP8 as plain weights");
  merging->add_flag("--keep-values", flags.keeps_values,
                    "Copy the numbers and strings of PyTorch's files, which may be secrets");
  merging->add_flag("--overwrite", flags.overwrites, "Replace another model in OUT");
  try {
    app.parse(argc, argv);
  } catch (CLI::Success const& help) {
    return app.exit(help);
  } catch (CLI::ParseError const& error) {
    throw sl::UsageError(error.what(), ". See --help.");
  }
  if (*inspecting) inspect(open_all(in));
  if (*verifying) verify(open_all(in));
  if (*merging) merge(open_all(in), flags);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::exit_status_of([&] { return run(argc, argv); });
}
