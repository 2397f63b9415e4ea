#include <oneapi/dnnl/dnnl.hpp>

#include <map>
#include <optional>
#include <unordered_map>

#include "lm/cpu/multiplier.hpp"
#include "lm/cpu/tiled_product.hpp"

namespace lm::cpu {
namespace {

/// Without these instructions oneDNN refuses bf16, or emulates it more slowly than it does fp32.
bool multiplies_bf16() {
  auto const needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

dnnl::memory::desc describe(Index count, Index rows, Index columns, sl::DType dtype,
                            bool is_transposed) {
  using Type = dnnl::memory::data_type;
  using Tag = dnnl::memory::format_tag;
  Type const type = dtype == sl::DType::bfloat16 ? Type::bf16 : Type::f32;
  if (count == 1) return {{rows, columns}, type, is_transposed ? Tag::ba : Tag::ab};
  return {{count, rows, columns}, type, is_transposed ? Tag::acb : Tag::abc};
}

/// A primitive for one shape, with arguments that need only their addresses.
class Plan {
 public:
  Plan(Product const& p, dnnl::engine const& engine) {
    auto const a = describe(p.count, p.rows, p.depth, p.input, p.a_is_transposed);
    auto const b = describe(p.count, p.depth, p.columns, p.input, p.b_is_transposed);
    auto const c = describe(p.count, p.rows, p.columns, p.output, false);
#if DNNL_VERSION_MAJOR >= 3
    primitive_ = dnnl::matmul{dnnl::matmul::primitive_desc{engine, a, b, c}};
#else
    primitive_ = dnnl::matmul{dnnl::matmul::primitive_desc{dnnl::matmul::desc{a, b, c}, engine}};
#endif
    arguments_ = {{DNNL_ARG_SRC, {a, engine, nullptr}},
                  {DNNL_ARG_WEIGHTS, {b, engine, nullptr}},
                  {DNNL_ARG_DST, {c, engine, nullptr}}};
  }

  void run(dnnl::stream& stream, void const* a, void const* b, void* c) const {
    arguments_.at(DNNL_ARG_SRC).set_data_handle(const_cast<void*>(a));
    arguments_.at(DNNL_ARG_WEIGHTS).set_data_handle(const_cast<void*>(b));
    arguments_.at(DNNL_ARG_DST).set_data_handle(c);
    primitive_.execute(stream, arguments_);
    stream.wait();
  }

 private:
  dnnl::matmul primitive_;
  std::unordered_map<int, dnnl::memory> arguments_;
};

}  // namespace

class Multiplier::Implementation {
 public:
  void multiply(Product const& product, void const* a, void const* b, void* c) {
    if (product.input == sl::DType::float16) return widened<sl::fp16>(product, a, b, c);
    if (product.input == sl::DType::bfloat16 && !has_bf16_) {
      return widened<sl::bf16>(product, a, b, c);
    }
    direct(product, a, b, c);
  }

 private:
  void direct(Product const& product, void const* a, void const* b, void* c) {
    plans_.try_emplace(product, product, engine_).first->second.run(stream_, a, b, c);
  }

  template <class T>
  void widened(Product const& product, void const* a, void const* b, void* c) {
    if (!tiled_) tiled_.emplace();
    auto const into = [&](auto* out) {
      tiled_->multiply(product, static_cast<T const*>(a), static_cast<T const*>(b), out);
    };
    product.output == sl::DType::float32 ? into(static_cast<float*>(c)) : into(static_cast<T*>(c));
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  bool has_bf16_ = multiplies_bf16();
  std::map<Product, Plan> plans_;
  std::optional<TiledProduct> tiled_;
};

Multiplier::Multiplier() : implementation_{std::make_unique<Implementation>()} {}
Multiplier::~Multiplier() = default;

void Multiplier::multiply(Product const& product, void const* a, void const* b, void* c) {
  implementation_->multiply(product, a, b, c);
}

}  // namespace lm::cpu
