#pragma once

#include <shardlib/comm/group.hpp>

#include "sweep.hpp"

namespace bench {

template <class Place>
class GroupLibrary final : public Library {
 public:
  GroupLibrary(sl::Group<Place> const& world, bool is_adopted)
      : world_{world}, is_adopted_{is_adopted} {}

  [[nodiscard]] int rank() const override { return world_.rank(); }
  [[nodiscard]] int size() const override { return world_.size(); }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    auto const count = static_cast<sl::Index>(bytes);
    return is_adopted_ ? sl::Buffer<std::byte, Place>{count, world_.stream()}.share()
                       : world_.template allocate<std::byte>(count).share();
  }

  void copy(void* to, void const* from, std::size_t bytes) override {
    Place::copy(to, from, bytes, world_.stream());
    world_.synchronize(world_.stream());
  }

  void run(Case const& call, void* in, void* out) override {
    if (call.dtype == sl::DType::float32) run_as<float>(call, in, out);
    if (call.dtype == sl::DType::bfloat16) run_as<sl::bf16>(call, in, out);
    if (call.dtype == sl::DType::float16) run_as<sl::fp16>(call, in, out);
    world_.synchronize(world_.stream());
  }

  void barrier() override {
    world_.barrier(world_.stream());
    world_.synchronize(world_.stream());
  }

  double largest(double value) override {
    return std::ranges::max(world_.host().all_gather("a figure", value));
  }

 private:
  template <class T>
  void run_as(Case const& call, void* input, void* output) {
    std::span const in{static_cast<T*>(input), call.in_count};
    std::span const out{static_cast<T*>(output), call.out_count};
    auto const stream = world_.stream();
    if (call.operation == Operation::all_gather) world_.all_gather(in, out, stream);
    if (call.operation == Operation::reduce_scatter) world_.reduce_scatter(in, out, {}, stream);
    if (call.operation == Operation::all_reduce) world_.all_reduce(in, out, {}, stream);
    if (call.operation == Operation::all_to_all) world_.all_to_all(in, out, stream);
  }

  sl::Group<Place> world_;
  bool is_adopted_;
};

template <class Place>
void sweep(sl::Group<Place> const& world, SweepFlags const& flags) {
  GroupLibrary<Place> library{world, flags.is_adopted};
  sweep(library, flags);
}

}  // namespace bench
