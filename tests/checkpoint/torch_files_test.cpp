// What PyTorch itself writes is tested by tests/examples/read_pytorch_files.py.

#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/pytorch_run.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/checkpoint/torch/unpickle.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/create.hpp>

#include <algorithm>
#include <array>
#include <limits>

#include "checkpoint/torch_fixtures.hpp"
#include "support/checks.hpp"

namespace test {
namespace {

using sl::detail::concat;

std::string repeated(std::string_view text, std::size_t times) {
  std::string all;
  for (std::size_t i = 0; i < times; ++i) all += text;
  return all;
}

bool mentions(std::string const& message, std::string_view part) {
  return message.find(part) != std::string::npos;
}

void check_bad_pickle(std::string const& pickle, std::string_view cause) {
  check_throws<sl::FileError>([&] { sl::detail::unpickle(pickle, "p"); }, {cause});
}

struct TorchFiles : ScratchFolder {
  [[nodiscard]] sl::TensorFiles open(std::string const& object) const {
    return sl::TensorFiles{
        put(path() / "a.pt", torch_file(py::pickled(object), {0, 1, 2, 3, 4, 5}))};
  }
  void refuses(std::string const& object, std::string_view cause) const {
    check_throws<sl::FileError>([&] { static_cast<void>(open(object)); }, {"a.pt", cause});
  }
};

TEST_CASE("a damaged pickle is refused for its cause") {
  check_bad_pickle("N.", "protocol 2 to 5");
  check_bad_pickle("\x80\6N.", "protocol 2 to 5");
  for (auto const& [object, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "lacks its operands"},
           {"N(\x85", "lacks its operands"},
           {"NN", "middle of an object"},
           {"t", "lacks its mark"},
           {"h\1", "has not made"},
           {"Nr\xff\xff\xff\x7f", "memo"},
           {"\x8d\xff\xff\xff\xff\xff\xff\xff\xff", "ends too soon"},
           {"cno line", "ends too soon"},
           {"}(Nu", "has no value"},
           {")Na", "can have none"},
           {"]Nb", "can have none"},
           {"\x82\1", "opcode 130"},
           {repeated("(", 1'000'001), "limit of 1000000 unfinished"}})
    check_bad_pickle(py::pickled(object), cause);
  std::string const sound = py::pickled(py::tensor(0, {2}, {1}));
  for (std::size_t length = 2; length < sound.size(); ++length)
    check_bad_pickle(sound.substr(0, length), "ends too soon");
}

TEST_CASE_FIXTURE(TorchFiles, "no nesting overflows the stack") {
  std::string const deep = concat('N', repeated("\x85", 100'000));
  refuses(deep, "limit of 64");
  CHECK(open(py::instance("Deep", deep)).passed_over() == sl::Values{{"data", "any.Deep"}});
  CHECK(open(concat("K\5", repeated("\x85", 64))).values().at(repeated("0.", 63) + '0') == "5");
}

TEST_CASE_FIXTURE(TorchFiles, "a tensor stays inside its storage") {
  constexpr sl::Index huge = sl::Index{1} << 59;
  std::array<float, 4> values{};
  open(py::tensor(1, {2, 1, 2}, {1, huge, 3})).read("data", {0, 4}, std::span<float>{values});
  CHECK(values == std::array<float, 4>{1, 4, 2, 5});
  refuses(py::tensor(2, {2, 1, 2}, {1, 1, 3}), "past the end");
  refuses(py::tensor(-1, {1}, {1}), "past the end");
  refuses(py::tensor(std::numeric_limits<sl::Index>::max(), {2}, {1}), "past the end");
  refuses(py::tensor(0, {33}, {huge}), "past the end");  // the product wraps to zero
  refuses(py::tensor(5, {2}, {-1}), "whole number");
  refuses(py::tensor(0, {2}, {}), "strides");
  refuses(py::tensor(0, {0, huge, huge}, {0, 0, 0}), "overflows");
  refuses(py::dictionary(py::text(std::string(1 << 16, 'n')) + 'N'), "past the limit");
  refuses(py::dictionary(py::text("\xff") + 'N'), "not UTF-8");
}

TEST_CASE_FIXTURE(TorchFiles, "a long pickle is refused before it is read") {
  fs::resize_file(put(path() / ".metadata", ""), sl::detail::max_pickle_bytes + 1);
  check_throws<sl::FileError>([&] { sl::TensorFiles const files{path()}; }, {"past the limit"});
}

TEST_CASE_FIXTURE(TorchFiles, "a chunk's archive is opened only by a read that needs it") {
  DistributedFiles saved{3};
  saved.data.resize(saved.data.size() - 1);
  put(path() / ".metadata", saved.metadata);
  put(path() / "f", saved.data);
  sl::TensorFiles const files{path()};
  CHECK(files.values() == sl::Values{{"step", "7"}});
  std::array<float, 2> values{};
  files.read("w", {2, 4}, std::span<float>{values});
  CHECK(values == std::array<float, 2>{1, -1});
  check_throws<sl::FileError>([&] { files.read("w", {3, 5}, std::span<float>{values}); },
                              {"cut short", "'w'"});
}

TEST_CASE_FIXTURE(TorchFiles, "a damaged storage leaves the state untouched") {
  std::string content = torch_file(py::pickled(py::tensor(0, {3}, {1})), {1, 2, 3});
  content[content.find(raw<float>({3}))] ^= 1;
  put(path() / "a.pt", content);
  sl::launch(3, [&](sl::Group<>& world) {
    sl::Model model;
    model.add("data", {3}, sl::init::Zeros{});
    sl::FullySharded fsdp{world, model, sl::wrap::None{}};
    check_throws<sl::FileError>([&] { sl::load(world, path() / "a.pt", fsdp); }, {"'data'", "CRC"});
    sl::StateDict after = sl::state_dict(world, sl::FullView{fsdp});
    CHECK(after.tensors.at("data").view<float>()[0] == 0);
  });
}

TEST_CASE_FIXTURE(TorchFiles, "ranks check the CRC of a storage that they share out") {
  constexpr sl::Index rows = 601;
  constexpr sl::Index columns = 499;
  std::string const matrix = py::tensor(0, {rows, columns}, {columns, 1});
  std::string const sound = torch_file(py::pickled(matrix), std::vector<float>(rows * columns, 1));
  std::size_t const first = sound.find(raw<float>({1, 1}));
  auto const load_cut_along = [&](int dim, bool is_damaged) {
    sl::launch(3, [&](sl::Group<>& world) {
      auto tensor = sl::zeros<float>(world, sl::ChunkSpec{dim}, {rows, columns}, {.name = "data"});
      auto const load = [&] { sl::load(world, path() / "a.pt", tensor); };
      auto const bytes_read = [] {
        return sl::detail::read_number("/proc/thread-self/io", "rchar:").value_or(0);
      };
      std::uint64_t const before = bytes_read();
      if (is_damaged) check_throws<sl::FileError>(load, {"'data'", "CRC"});
      if (!is_damaged) load();
      // A rank reads its third twice, and a little of the archive.
      if (dim == 0 && !is_damaged) CHECK(bytes_read() - before < sound.size() * 9 / 10);
      auto const values = tensor.local_shards()[0].view;
      CHECK(std::ranges::count(values, is_damaged ? 0.0F : 1.0F) == values.size());
    });
  };
  for (int const dim : {0, 1}) {
    put(path() / "a.pt", sound);
    load_cut_along(dim, false);
    for (sl::Index const element : {sl::Index{0}, rows * columns / 2, rows * columns - 1}) {
      std::string damaged = sound;
      damaged[first + 4 * element] ^= 1;
      put(path() / "a.pt", damaged);
      load_cut_along(dim, true);
    }
  }
}

TEST_CASE_FIXTURE(TorchFiles, "NumPy's plain scalars are values, and the others are passed over") {
  using namespace py;
  CHECK(open(numpy_scalar("f8", bytes(raw<double>({0.01})), "core")).values().at("data") == "0.01");
  CHECK(open(numpy_scalar("i2", latin1("\xc3\xbe\xc3\xbf"))).values().at("data") == "-2");
  for (std::string const& other :
       {numpy_scalar("i2", bytes("1")), numpy_scalar("i2", bytes("123")),
        numpy_scalar("f1", bytes("1")), numpy_scalar("i2", bytes("12"), "core", ">"),
        numpy_scalar("c8", bytes("12345678")), numpy_scalar("u1", latin1("\xc3")),
        numpy_scalar("u1", latin1("\xc4\x80"))})
    CHECK(open(other).passed_over().contains("data"));
}

TEST_CASE_FIXTURE(TorchFiles, "an object with tensors inside is left out only when that is asked") {
  using namespace py;
  using namespace std::string_literals;
  std::string const pair = tensor(0, {2}, {1});
  refuses(instance("Module", pair), "(any.Module) with tensors inside");
  // The second object reaches its tensor only through what the search of the first has met.
  sl::TensorFiles const files = open(
      dictionary(concat(text("data"), pair, text("a"), instance("Loss", tuple(pair) + "q\0"s),
                        text("b"), instance("Other", "h\0"s), text("c"), instance("Plain", "N"))));
  CHECK(files.passed_over() == sl::Values{{"a", "any.Loss, with tensors inside"},
                                          {"b", "any.Other, with tensors inside"},
                                          {"c", "any.Plain"}});
  auto const only_data = [](std::string const& stored) {
    return stored == "data" ? std::optional{stored} : std::nullopt;
  };
  sl::launch(2, [&](sl::Group<>& world) {
    auto data = sl::zeros<float>(world, sl::ChunkSpec{0}, {2}, {.name = "data"});
    check_throws<sl::FileError>([&] { sl::load(world, files, data); },
                                {"unexpected 'a', 'b'", "any.Other", "state_dict()", "`drop`"});
    CHECK(sl::load(world, files, data, {.strict = false}).unexpected == std::vector{"a"s, "b"s});
    sl::load(world, files, data, {.rename = only_data});
    sl::load(world, files, data, {.drop = [](auto const& entry) { return entry != "data"; }});
    CHECK(data.local_shards()[0].view[0] == static_cast<float>(world.rank()));
  });
  check_throws<sl::FileError>([&] { sl::merge(files, path() / "out"); }, {"'a'", "--drop"});
  CHECK(!fs::exists(path() / "out"));
  sl::merge(files, path() / "out", {.rename = only_data});
  CHECK(sl::TensorFiles{path() / "out"}.tensors().size() == 1);
}

TEST_CASE_FIXTURE(TorchFiles, "the search for tensors inside shared objects is bounded") {
  using namespace std::string_literals;
  std::string const shared = py::tuple(repeated("N", 100'000) + py::tensor(0, {2}, {1})) + "q\0"s;
  refuses(py::tuple(py::instance("A", shared) + repeated(py::instance("A", "h\0"s), 1000)),
          "past the limit");
}

/// A run whose tensors "tied" and "late" hold 0 and 1, with the moments 2 and 3, and 4 and 5. The
/// first is also called "w", and has taken 5 steps. `settings` are added to its group.
std::string saved_run(sl::Index steps_of_late, std::string const& settings = {},
                      bool is_numbered = false) {
  using namespace py;
  std::string const tied = is_numbered ? integer(0) : text("tied");
  std::string const late = is_numbered ? integer(1) : text("late");
  std::string const pair = tensor(0, {2}, {1});
  auto const moments = [&](std::string const& step) {
    return dictionary(concat(text("step"), step, text("exp_avg"), tensor(2, {2}, {1}),
                             text("exp_avg_sq"), tensor(4, {2}, {1})));
  };
  std::string const group =
      concat(text("params"), tuple(tied + late), text("lr"), integer(1), text("betas"),
             integers({0, 0}), text("eps"), integer(1), text("weight_decay"), integer(0), settings);
  std::string const optim = concat(
      text("state"),
      dictionary(concat(tied, moments(tensor(5, {}, {})), late, moments(integer(steps_of_late)))),
      text("param_groups"), tuple(dictionary(group)));
  return dictionary(concat(
      text("model"), dictionary(concat(text("w"), pair, text("tied"), pair, text("late"), pair)),
      text("optim"), dictionary(optim), text("other"), pair));
}

TEST_CASE_FIXTURE(TorchFiles, "a resume gives each tensor its own count, under any of its names") {
  sl::TensorFiles const files = open(saved_run(2));
  for (int const ranks : {1, 3}) {
    sl::launch(ranks, [&](sl::Group<>& world) {
      sl::Model model;
      model.tie("tied", model.add("w", {2}, sl::init::Zeros{}));
      model.add("late", {2}, sl::init::Zeros{});
      sl::FullySharded fsdp{world, model, sl::wrap::None{}};
      check_throws<sl::UsageError>([&] { sl::resume_from_pytorch(world, files, fsdp); },
                                   {"no AdamW"});
      {
        sl::Sgd sgd{fsdp, {.lr = 1}};
        check_throws<sl::UsageError>([&] { sl::resume_from_pytorch(world, files, {fsdp, sgd}); },
                                     {"another optimizer"});
      }
      sl::AdamW adamw{fsdp, {.lr = 2, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0}};
      auto const count = [&](std::string const& entry) {
        return sl::state_dict(world, sl::FullView{adamw}).tensors.at(entry).view<sl::Index>()[0];
      };
      check_throws<sl::FileError>([&] { sl::resume_from_pytorch(world, files, {fsdp, adamw}); },
                                  {"lr 1", "has 2", "may_differ"});
      CHECK(count("adamw.updates") == 0);
      CHECK(sl::resume_from_pytorch(world, files, {fsdp, adamw}, {.may_differ = {"lr"}}) == 5);
      CHECK(count("adamw.updates") == 5);
      CHECK(count("adamw.updates.w") == 5);
      CHECK(count("adamw.updates.late") == 2);
      sl::StateDict after = sl::state_dict(world, sl::FullView{adamw});
      CHECK(after.tensors.at("w.exp_avg_sq").view<float>()[1] == 5);
    });
  }
}

TEST_CASE_FIXTURE(TorchFiles, "a fused tensor resumes from parts that have taken as many steps") {
  sl::TensorFiles const uneven = open(saved_run(2));
  fs::remove(path() / "a.pt");
  sl::TensorFiles const even = open(saved_run(5));
  sl::launch(2, [&](sl::Group<>& world) {
    sl::Model model;
    model.add("fused", {4}, sl::init::Zeros{});
    sl::FullySharded fsdp{world, model, sl::wrap::None{}};
    sl::AdamW adamw{fsdp, {.lr = 1, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0}};
    sl::State const apart = sl::mapped(
        {fsdp, adamw}, [](sl::Listing& tensors) { tensors.split("fused", 0, {"tied", "late"}); });
    sl::PyTorchRunOptions const options{.drop = [](auto const& name) { return name == "model.w"; }};
    check_throws<sl::FileError>([&] { sl::resume_from_pytorch(world, uneven, apart, options); },
                                {"another part of 'fused'"});
    CHECK(sl::resume_from_pytorch(world, even, apart, options) == 5);
    sl::StateDict after = sl::state_dict(world, sl::FullView{adamw});
    CHECK(after.tensors.at("adamw.updates.fused").view<sl::Index>()[0] == 5);
    auto const moments = after.tensors.at("fused.exp_avg").view<float>();
    CHECK(std::vector<float>{moments.data(), moments.data() + 4} == std::vector<float>{2, 3, 2, 3});
  });
}

/// Gives a quarter of the base rate at one step, and all of it at the others.
struct DipAt {
  sl::Index step;
  double operator()(double base, sl::Index now) const { return now == step ? base / 4 : base; }
};

/// Returns the count of updates that "late" has after a resume, or else the error.
std::string resume(sl::TensorFiles const& files, double lr, DipAt schedule,
                   sl::PyTorchRunOptions const& options = {}) try {
  sl::Index count = 0;
  sl::launch(2, [&](sl::Group<>& world) {
    sl::Model model;
    model.tie("tied", model.add("w", {2}, sl::init::Zeros{}));
    model.add("late", {2}, sl::init::Zeros{});
    sl::FullySharded fsdp{world, model, sl::wrap::None{}};
    sl::AdamW adamw{
        fsdp, {.lr = lr, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0}, schedule};
    sl::resume_from_pytorch(world, files, {fsdp, adamw}, options);
    sl::StateDict after = sl::state_dict(world, sl::FullView{adamw});
    CHECK(after.tensors.at("late.exp_avg_sq").view<float>()[1] == 5);
    if (world.rank() == 0) count = after.tensors.at("adamw.updates.late").view<sl::Index>()[0];
  });
  return concat(count);
} catch (sl::FileError const& error) {
  return error.what();
}

TEST_CASE_FIXTURE(TorchFiles, "a resume compares the saved rate with the schedule at that step") {
  for (std::string const& scheduler : {py::text("initial_lr") + py::integer(4), std::string{}}) {
    sl::TensorFiles const files = open(saved_run(2, scheduler));
    for (sl::Index const step : {4, 5}) CHECK(resume(files, 4, {step}) == "2");
    for (sl::Index const step : {2, 3, 6})
      CHECK(mentions(resume(files, 4, {step}), "lr 1 after 5 steps, but this AdamW has 4"));
    CHECK(resume(files, 4, {6}, {.may_differ = {"lr"}}) == "2");
    CHECK((resume(files, 1, {9}) == "2") == scheduler.empty());
  }
}

TEST_CASE_FIXTURE(TorchFiles, "a resume takes the names of numbered parameters") {
  auto const with = [&](std::string const& settings, std::vector<std::string> const& names) {
    return resume(open(saved_run(2, settings, true)), 1, {9}, {.parameters = names});
  };
  CHECK(with("", {"w", "late"}) == "2");
  CHECK(with("", {"late", "tied"}) == "5");
  std::string const named = py::text("param_names") + py::tuple(py::text("w") + py::text("late"));
  CHECK(with(named, {}) == "2");
  CHECK(with(named, {"late", "w"}) == "5");
  CHECK(mentions(with("", {}), "2 parameters only by number"));
  CHECK(mentions(with("", {"w"}), "Set `parameters`"));
  CHECK(mentions(with("", {"w", "w"}), "both called 'w'"));
  std::string const misspelt = with("", {"w", "lat"});
  CHECK(mentions(misspelt, "`parameters`"));
  for (char const* const lacking : {"`rename`", "`strict`"}) CHECK(!mentions(misspelt, lacking));
}

}  // namespace
}  // namespace test
