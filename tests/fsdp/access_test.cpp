#include "support/ones.hpp"

// It is null unless the program has AddressSanitizer.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" __attribute__((weak)) int __asan_address_is_poisoned(void const volatile* address);

namespace test {
namespace {

TEST_CASE("what initial_values leaves unwritten takes its init op") {
  sl::Model model = Ones<>::model();
  sl::TensorId const adapter = model.add("lora_A", {300}, sl::init::Normal{0, 1});
  auto const read = [](sl::TensorInfo const& tensor, sl::Range range, std::span<float> values) {
    if (tensor.name == "a") std::ranges::fill(values, 5.0F);
    if (tensor.name == "lora_A" && range.begin == 0) values[0] = 9;
  };
  once_on_ranks(3, [&](Group& world) {
    auto const adapter_of = [&](Ones<>& ones) {
      std::vector<float> seen;
      ones.fsdp.forward({}, ones.stream, [&](auto weights) {
        for (float const weight : download(world, weights[adapter])) seen.push_back(weight);
      });
      return seen;
    };
    Ones plain{world, {}, model};
    std::vector<float> expected = adapter_of(plain);
    expected[0] = 9;
    for (bool const from_rank_0 : {false, true}) {
      Ones ones{world, {.initial_values = read, .sync_module_states = from_rank_0}, model};
      CHECK((ones.weight({1}) == 5 && ones.weight({2}) == 1));
      CHECK(adapter_of(ones) == expected);
    }
  });
}

TEST_CASE("check_access catches a write to weights, and a read after their release") {
  once_on_ranks(2, [](Group& world) {
    Ones ones{world, {.check_access = true}};
    ones.give(0.5);
    ones.step();
    CHECK(ones.weight() == 0.5);

    sl::bf16 const* kept = nullptr;
    auto const write = [&](auto weights) {
      kept = weights[{1}].data();
      upload(world, const_cast<sl::bf16*>(kept), std::vector{sl::bf16{42.0F}});
    };
    check_throws<sl::UsageError>([&] { ones.fsdp.forward({1}, ones.stream, write); },
                                 {"written to the weights of unit 'a'"});
    CHECK(ones.weight({1}) == 1);
    if (__asan_address_is_poisoned != nullptr && Place::memory == sl::Memory::host)
      CHECK(__asan_address_is_poisoned(kept) == 1);
    else
      CHECK(std::isnan(float{download(world, kept, 1).front()}));
  });
}

}  // namespace
}  // namespace test
