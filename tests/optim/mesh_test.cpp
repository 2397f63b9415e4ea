#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/best_state.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <limits>

#include "support/mesh_engine.hpp"
#include "support/plain_product.hpp"

namespace optim_mesh_test {

using namespace test;

struct Clamp {
  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& gradient, Pack const& /*weight*/) const {
    return gradient.min(0.25F);
  }
};

/// Three optimizers, two copies of the weights and a clipper, on one model.
struct Everything {
  Everything(Mesh const& mesh, sl::Model<> const& model, sl::DType master, sl::DType state)
      : engine{mesh, {.master_dtype = master}, model},
        muon{engine.fsdp,
             multiply_plainly,
             {.lr = 0.02, .iterations = 1, .only = is_for_muon, .state_dtype = state}},
        adamw{engine.fsdp,
              {.lr = 0.01,
               .groups = {{sl::name_contains("qkv"), 0.03}},
               .only = is_for_adamw,
               .state_dtype = state}},
        sgd{engine.fsdp, {.lr = 0.1, .momentum = 0.9, .only = is_for_sgd, .state_dtype = state}},
        ema{engine.fsdp, {.decay = 0.5}},
        best{engine.fsdp} {
    for (int step = 0; step < 3; ++step) {
      engine.fsdp.set_frozen(step == 1 ? sl::name_contains("by_column") : nullptr);
      engine.passes(3);
      auto const clip = [&](sl::Gradients<Place>& gradients) {
        for (sl::TensorInfo const* const tensor : gradients.tensors())
          gradients.scale(*tensor, tensor->shape.ndim() == 2 ? 0.5 : 1);
        gradients.transform(Clamp{}, sl::name_contains("qkv"));
        norms = gradients.norms();
      };
      ema.update(sl::step(std::tie(muon, adamw, sgd), clip, engine.stream));
      if (step == 1) ema.swapped_in(engine.stream, [&] { best.offer({}, engine.stream); });
    }
  }

  static bool is_for_muon(sl::TensorInfo const& tensor) {
    return tensor.shape.ndim() == 2 && (tensor.name.starts_with("h.0") || tensor.name == "few");
  }
  static bool is_for_sgd(sl::TensorInfo const& tensor) { return tensor.name == "h.1.out"; }
  static bool is_for_adamw(sl::TensorInfo const& tensor) {
    return !is_for_muon(tensor) && !is_for_sgd(tensor);
  }

  template <class Visit>
  void for_each_source(Visit const& visit) {
    std::apply([&](auto&... each) { (visit(each), ...); },
               std::tie(engine.fsdp, muon, adamw, sgd, ema, best));
  }

  MeshEngine<ExactBf16> engine;
  sl::Muon<Place> muon;
  sl::AdamW<Place> adamw;
  sl::Sgd<Place> sgd;
  sl::Ema<Place> ema;
  sl::BestState<Place> best;
  std::vector<double> norms;
};

TEST_CASE("on a mesh, optimizers, averages and clippers give one rank's bits, rounded or not") {
  using enum sl::DType;
  for (auto const& [ranks, tensor, kv_heads, master, state] :
       {std::tuple{4, 2, 2, float32, float32},
        {4, 2, 1, bfloat16, bfloat16},
        {3, 3, 1, float32, bfloat16},
        {4, 4, 1, bfloat16, float32}}) {
    sl::Model<> const model = mesh_model(kv_heads);
    once_on_ranks(ranks, [&](Group& world) {
      Mesh const alone = alone_in(world);
      Everything one{alone, model, master, state};
      Wholes expected;
      one.for_each_source([&](auto& source) { expected.merge(wholes_of(alone.world(), source)); });
      Everything all{mesh_of(world, tensor), model, master, state};
      all.for_each_source([&](auto& source) { check_held(world, source, expected); });
      CHECK(all.norms.size() == model.tensors().size());
      for (std::size_t i = 0; i < all.norms.size(); ++i)
        CHECK(all.norms[i] == doctest::Approx(one.norms.at(i)).epsilon(1e-6));
      // The many shards of a fused tensor are not padded apart.
      CHECK(all.best.state_bytes() <= all.engine.fsdp.memory().gradients);
    });
  }
}

TEST_CASE("an update that rounds row by row still leaves the codes of whole blocks") {
  once_on_ranks(4, [](Group& world) {
    std::vector<std::vector<sl::bf16>> gathered;
    MeshEngine<ExactBf16> engine{
        mesh_of(world, 2), {.gather_codec = sl::BlockCodec::int8}, mesh_model(2, 64)};
    sl::AdamW adamw{engine.fsdp, {.lr = 0.1, .state_dtype = sl::DType::bfloat16}};
    engine.passes(2);
    sl::step(adamw, sl::NoClip{}, engine.stream);
    for (int pass = 0; pass < 2; ++pass) {
      engine.fsdp.forward({1}, engine.stream, [&](auto weights) {
        gathered.push_back(download(world, weights.flat()));
      });
      engine.fsdp.begin_access(engine.stream);
      engine.fsdp.end_write(engine.stream);
    }
    CHECK(same_bits(gathered[0], gathered[1]));
  });
}

/// A tensor of two elements that the axis "tensor" splits, and one of one that it does not.
struct Pair {
  static sl::Model<> model() {
    sl::Model made;
    made.place(made.add("split", {2}, sl::init::Ones{}), sl::Split{"tensor", 0});
    made.add("replicated", {1}, sl::init::Ones{});
    return made;
  }

  explicit Pair(Group const& world)
      : mesh{mesh_of(world, 2)}, fsdp{mesh, model(), sl::wrap::None{}}, sgd{fsdp, {.lr = 1}} {}

  void backward(float first, float second, float replicated) {
    Group const& world = mesh.world();
    fsdp.begin_backward_pass({.weight = 3}, world.stream());
    fsdp.backward({}, world.stream(), [&](auto /*weights*/, auto gradients) {
      upload(world, gradients[sl::TensorId{0}].data(), {world.rank() % 2 == 0 ? first : second});
      upload(world, gradients[sl::TensorId{1}].data(), {replicated});
    });
  }

  Mesh mesh;
  sl::FullySharded<ExactFp32, Place> fsdp;
  sl::Sgd<Place> sgd;
};

TEST_CASE("a norm spans the tensor axis, and counts a replica once") {
  once_on_ranks(4, [](Group& world) {
    Pair pair{world};
    pair.backward(3, 4, 0);
    CHECK(sl::step(pair.sgd, sl::NoClip{}, world.stream()).read().grad_norm == 5);
    pair.backward(3, 4, 12);
    sl::StepReport const report = sl::Clipper{pair.fsdp, sl::Clip<>{6.5}}(world.stream()).read();
    CHECK((report.grad_norm == 13 && report.total_weight == 6));
    sl::step(pair.sgd, sl::NoClip{}, world.stream());
    check_held(world, pair.fsdp, {{"split", {-3.5, -5}}, {"replicated", {-5}}}, 1e-5F);
  });
}

TEST_CASE("a norm spans the stages and the experts, and counts what both places hold once") {
  for (bool const is_staged : {true, false}) {
    once_on_ranks(2, [is_staged](Group& world) {
      sl::Model model;
      sl::TensorId const shared = model.add("shared", {1}, sl::init::Ones{});
      std::vector<sl::TensorId> own;
      for (int stage = 0; is_staged && stage < 2; ++stage) {
        own.push_back(model.add("own." + std::to_string(stage), {1}, sl::init::Ones{}));
        for (sl::TensorId const id : {own.back(), shared})
          model.place(id, sl::At{"pipeline", stage});
      }
      if (!is_staged) {
        own.assign(2, model.add("experts", {2, 1}, sl::init::Ones{}));
        model.place(own[0], sl::Split{"expert", 0});
      }
      Mesh const mesh{world, {{"data", 1}, {is_staged ? "pipeline" : "expert", 2}}};
      sl::FullySharded<ExactFp32, Place> fsdp{mesh, model, sl::wrap::None{}, {.gives_sums = true}};
      sl::Sgd<Place> sgd{fsdp, {.lr = 1}};
      for (auto const& [addend, norm] : {std::pair{0.F, 5.F}, {6.F, 13.F}}) {
        // Stages share one micro-batch, and the ranks of an expert axis each have their own.
        fsdp.begin_backward_pass({.weight = is_staged ? 1.F : 0.5F}, world.stream());
        fsdp.backward({}, world.stream(), [&, part = addend](auto /*weights*/, auto gradients) {
          upload(world, gradients[own[world.rank()]].data(), {world.rank() == 0 ? 3.F : 4.F});
          upload(world, gradients[shared].data(), {part});
        });
        CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().grad_norm == norm);
      }
    });
  }
}

TEST_CASE("a NaN on one tensor rank has every rank skip everything, and lower its scale") {
  once_on_ranks(4, [](Group& world) {
    Pair pair{world};
    sl::LossScaler scaler{world, {.initial_scale = 8}};
    pair.sgd.use(scaler);
    sl::Ema ema{pair.fsdp};
    pair.backward(8, world.rank() == 3 ? std::numeric_limits<float>::quiet_NaN() : 8, 8);
    auto const pending = sl::step(pair.sgd, sl::NoClip{}, world.stream());
    ema.update(pending);
    CHECK((pending.read().skipped && !ema.is_used() && scaler.read(world.stream()) == 4));
    pair.backward(8, 12, 16);
    sl::step(pair.sgd, sl::NoClip{}, world.stream());
    check_held(world, pair.fsdp, {{"split", {-1, -2}}, {"replicated", {-3}}});
  });
}

TEST_CASE("sources beside a model on a mesh must count each micro-batch once") {
  once_on_ranks(4, [](Group& world) {
    Pair pair{world};
    sl::Model plain;
    sl::TensorId const id = plain.add("plain", {1}, sl::init::Ones{});
    sl::FullySharded<ExactFp32, Place> other{world, plain, sl::wrap::None{}};
    sl::Sgd beside{other, {.lr = 1}};
    auto own = upload<float>(world, {1, 84});
    sl::ParameterList list{world};
    list.add("own", {}, own.data(), own.data() + 1, {.primary = world.rank() == 0});
    sl::Sgd listed{list, {.lr = 1}};
    auto const step = [&](float weight) {
      pair.backward(3, 4, 0);
      other.begin_backward_pass({.weight = weight}, world.stream());
      other.backward({}, world.stream(), [&](auto /*weights*/, auto gradients) {
        upload(world, gradients[id].data(), {12.0F});
      });
      return sl::step(std::tie(beside, pair.sgd, listed), sl::NoClip{}, world.stream()).read();
    };
    check_throws<sl::UsageError>([&] { step(3); }, {"each micro-batch once"});
    sl::StepReport const report = step(world.rank() % 2 == 0 ? 3 : 0);
    CHECK((report.grad_norm == 85 && report.total_weight == 6));
    check_held(world, other, {{"plain", {-11}}});
    CHECK(download(world, own).front() == -83);
  });
}

}  // namespace optim_mesh_test
