#pragma once

#include <memory>

#include "lm/engine/device.hpp"

namespace lm::cpu {

/// Matrix products through oneDNN. The first product of each shape prepares its code and memory.
class Multiplier {
 public:
  Multiplier();
  ~Multiplier();

  void multiply(Product const& product, void const* a, void const* b, void* c);

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace lm::cpu
