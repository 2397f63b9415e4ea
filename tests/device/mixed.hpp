#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <vector>

namespace test {

/// Both compilers instantiate this for `Cpu`, and the linker keeps either's copy of each part.
template <class Place>
std::vector<float> after_one_step(sl::Group<Place> const& world) {
  std::vector<float> values(2 * 1001, 0.75F);
  sl::Buffer<float, Place> const memory{std::ssize(values), world.stream()};
  Place::copy(memory.data(), values.data(), memory.bytes(), world.stream());
  sl::ParameterList<Place> list{world};
  list.add("w", {1001}, memory.data(), memory.data() + 1001);
  sl::Sgd sgd{list, {.lr = 0.5}};
  sl::step(sgd, sl::NoClip{}, world.stream());
  sl::detail::read_back(world, values.data(), memory.data(), memory.bytes(), world.stream());
  values.resize(1001);
  return values;
}

std::vector<float> nvcc_after_one_step(sl::Group<> const& world);

/// Throws a `DeviceError` without a GPU.
void nvcc_check_step_on_gpu(std::vector<float> const& expected);

}  // namespace test
