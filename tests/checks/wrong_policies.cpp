// Each case must not compile, and its first error must hold the words beside its number.
// must_not_compile.py chooses them one at a time.

#include "wrong_policies.hpp"

#ifndef CASE
#define CASE 0
#endif

struct Nothing {};

struct ByValue : sl::rules::Sgd {
  template <class Pack>
  static void advance(Pack /*weight*/, Pack const& /*gradient*/, Pack* /*state*/,
                      Coefficients const& /*c*/) {}
};

void misuse(sl::Group<> const& world, sl::Model<>& model) {
  [[maybe_unused]] std::vector<float> floats(4);
  [[maybe_unused]] std::vector<int> integers(4);
  [[maybe_unused]] sl::ParameterList list{world};
  model.mark("h", "Block");
#if CASE == 1  // Spec needs `std::vector<Box> boxes(
  sl::zeros<float>(world, Nothing{}, {4});
#elif CASE == 2   // T needs a dtype
  sl::zeros<Nothing>(world, sl::ChunkSpec{}, {4});
#elif CASE == 3   // an init op must be trivially copyable and have `operator()(RandomKey
  sl::create<float>(world, sl::ChunkSpec{}, {4}, Nothing{});
#elif CASE == 4   // declare it as Model<YourOp>
  model.add("w", {4}, [](sl::RandomKey, sl::Index) { return 1; });
#elif CASE == 5   // Place needs `memory`
  sl::Buffer<float, Nothing> buffer;
#elif CASE == 6   // Place needs `memory`
  static_assert(sizeof(sl::Group<Nothing>) > 0);
#elif CASE == 7   // Place needs `memory`
  static_assert(sizeof(sl::FullySharded<sl::FullPrecision, Nothing>) > 0);
#elif CASE == 8   // Place needs `memory`
  static_assert(sizeof(sl::ShardedTensor<float, sl::ChunkSpec, Nothing>) > 0);
#elif CASE == 9   // the parameter and reduce dtypes must each be float, bf16 or fp16
  sl::FullySharded<sl::MixedPrecision<double> > fsdp{world, model, sl::wrap::None{}};
#elif CASE == 10  // Precision must be MixedPrecision
  sl::FullySharded<sl::bf16> fsdp{world, model, sl::wrap::None{}};
#elif CASE == 11  // a wrap policy needs `std::vector<UnitSpec> units(
  sl::FullySharded fsdp{world, model, Nothing{}};
#elif CASE == 12  // Algorithm needs static `reduce_scatter` and `all_reduce`
  world.all_reduce<Nothing>(floats, floats);
#elif CASE == 13  // a reduction can mix only float, bf16 and fp16
  world.all_reduce(floats, integers);
#elif CASE == 14  // needs the same dtype for its input and its output
  world.all_gather(floats, integers);
#elif CASE == 15  // a schedule must be trivially copyable and have `double operator()(
  sl::AdamW adamw{list, {}, Nothing{}};
#elif CASE == 16  // a clipper needs `void operator()(Gradients<Place>&)`
  sl::AdamW adamw{list};
  sl::step(adamw, 1.0);
#elif CASE == 17  // a clipper needs `void operator()(Gradients<Place>&)`
  sl::Clipper clip{list, Nothing{}};
#elif CASE == 18  // a rule must be trivially copyable and have `name`
  sl::DenseOptimizer optimizer{list, Nothing{}};
#elif CASE == 19  // a matrix rule also needs `transform(
  sl::MatrixOptimizer optimizer{list, sl::rules::Sgd{}, sl::Multiplier<sl::Cpu>{}};
#elif CASE == 40  // a row source needs `row_shards()`
  sl::SparseOptimizer sparse{list};
#elif CASE == 50  // needs whole rows; give it to a SparseOptimizer
  sl::DenseOptimizer optimizer{list, sl::rows::RowwiseAdagrad{}};
#elif CASE == 51  // a clipper that changes itself needs `State state()`
  [](sl::Trainer<>& trainer) {
    trainer.clip_with([steps = 0](sl::Gradients<>&) mutable { ++steps; });
  };
#elif CASE == 52  // std::function and std::ref would hide a clipper's `state()`
  [](sl::Trainer<>& trainer) { trainer.clip_with(std::function<void(sl::Gradients<>&)>{}); };
#elif CASE == 53  // a parameter source needs `Place`, `group()`
  Nothing nothing;
  sl::AdamW adamw{nothing};
#elif CASE == 54  // `advance` must take its weight as `Pack&`
  sl::DenseOptimizer optimizer{list, ByValue{}};
#elif CASE == 55  // and `uses_state()` must be const
  struct Changing : sl::rules::Sgd {
    void validate(double /*weight_decay*/) {}
  };
  sl::DenseOptimizer optimizer{list, Changing{}};
#elif CASE == 20  // Precision must be MixedPrecision
  sl::FlatParamHandle<sl::bf16> handle{world, model};
#elif CASE == 21  // a frozen tensor's type needs a dtype
  model.add_frozen<Nothing>("w", {4});
#elif CASE == 22  // add_frozen<T> needs an init op, or a function
  model.add_frozen<int>("w", {4}, Nothing{});
#elif CASE == 30  // a view must be copyable and have `Listing list(ViewRequest const&) const`
  sl::save(world, "folder", Nothing{});
#endif
}
