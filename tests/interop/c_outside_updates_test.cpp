#include "interop/c_support.hpp"

namespace {

using test::CNet;
using test::fails;
using test::NetBatch;
using test::Owned;
using test::succeeds;

/// One array of a tensor, as shardlib_fsdp_shard_to_dlpack lends it.
struct LentShard {
  LentShard(shardlib_fsdp fsdp, std::size_t id, shardlib_shard_array array) {
    DLManagedTensor* managed = nullptr;
    succeeds(shardlib_fsdp_shard_to_dlpack(fsdp, id, array, &shard, &managed));
    tensor = {managed, [](DLManagedTensor* lent) { lent->deleter(lent); }};
  }

  template <class T = float>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(tensor->dl_tensor.data);
  }

  template <class T = float>
  [[nodiscard]] std::vector<T> read(test::Group const& world) const {
    return test::download(world, data<T>(), shard.count);
  }

  template <class T>
  void fill(test::Group const& world, T value) const {
    std::vector<T> const values(static_cast<std::size_t>(shard.count), value);
    test::upload(world, data<T>(), values);
    world.synchronize(world.stream());
  }

  shardlib_shard shard{};
  std::shared_ptr<DLManagedTensor> tensor;
};

void open_shards(shardlib_fsdp fsdp) {
  shardlib_shard const* shards = nullptr;
  std::size_t count = 0;
  succeeds(shardlib_fsdp_begin_access(fsdp, nullptr, &shards, &count));
}

/// A framework's own gradient slices for a `CNet`.
class OwnGradients {
 public:
  explicit OwnGradients(CNet<> const& net) : net_{net} {
    succeeds(shardlib_fsdp_free_gradient_shards(net.fsdp));
    for (std::size_t unit = 0; unit < test::net_units; ++unit) {
      auto const size = static_cast<std::size_t>(place_of(unit).size);
      slices_.push_back(test::upload(net.world, std::vector<float>(size, 77)));
    }
    net.world.synchronize(net.world.stream());
  }

  void backward(NetBatch const& batch, bool adds) {
    net_.backward(batch, [&](std::size_t unit) {
      return shardlib_fsdp_finish_backward_into(net_.fsdp, unit, slices_[unit].data(), adds ? 1 : 0,
                                                nullptr);
    });
  }

  /// How far they are from the weighted sum of all ranks' at `steps`.
  [[nodiscard]] double error(std::vector<std::vector<float>> const& weights,
                             std::vector<int> const& steps) {
    double worst = 0;
    for (std::size_t id = 0; id < weights.size(); ++id) {
      shardlib_shard const shard = LentShard{net_.fsdp, id, SHARDLIB_VALUES}.shard;
      float* const run = slices_[std::min(id, test::net_units - 1)].data() + place_of(id).offset;
      auto i = static_cast<std::size_t>(shard.first);
      for (double rest : test::download(net_.world, run, shard.count)) {
        for (int const step : steps) {
          for (NetBatch batch{0, step}; batch.rank < net_.world.size(); ++batch.rank)
            rest -= batch.weight() * batch.gradient(id, i, weights[id][i]);
        }
        if (!(std::abs(rest) <= worst)) worst = std::abs(rest);
        ++i;
      }
    }
    return worst;
  }

 private:
  struct InSlice {
    std::int64_t size = 0;
    std::int64_t offset = 0;
  };

  [[nodiscard]] InSlice place_of(std::size_t id) const {
    InSlice place;
    succeeds(shardlib_fsdp_gradient_slice(net_.fsdp, id, &place.size, &place.offset));
    return place;
  }

  CNet<> const& net_;
  std::vector<sl::Buffer<float, test::Place>> slices_;
};

/// A caller's arrays for shardlib_adamw_update.
struct AdamWArrays {
  AdamWArrays(test::Group const& world, std::vector<float> const& values)
      : weights{test::upload(world, values)},
        gradient{test::upload(world, values)},
        first{test::upload(world, std::vector<float>(values.size()))},
        second{test::upload(world, std::vector<float>(values.size()))},
        copy{test::upload(world, std::vector<float>(values.size()))} {
    world.synchronize(world.stream());
  }

  /// All but the first `skipped` elements.
  shardlib_adamw_piece piece(sl::Index skipped) {
    shardlib_adamw_piece made{};
    made.count = static_cast<sl::Index>(weights.size()) - skipped;
    made.weights = weights.data() + skipped;
    made.gradient = gradient.data() + skipped;
    made.exp_avg = first.data() + skipped;
    made.exp_avg_sq = second.data() + skipped;
    made.update = 1;
    made.lr = 0.03;
    made.weight_decay = 0.2;
    made.beta1 = 0.8;
    made.beta2 = 0.95;
    made.eps = 0.01;
    return made;
  }

  sl::Buffer<float, test::Place> weights, gradient, first, second, copy;
};

/// The weight after updates 1 to 3, by the paper's formula, if its gradient stays the same.
double after_three_updates(shardlib_adamw_piece const& rule, double weight, double gradient) {
  double first = 0;
  double second = 0;
  for (int update = 1; update <= 3; ++update) {
    first = rule.beta1 * first + (1 - rule.beta1) * gradient;
    second = rule.beta2 * second + (1 - rule.beta2) * gradient * gradient;
    double const root = std::sqrt(second / (1 - std::pow(rule.beta2, update)));
    weight *= 1 - rule.lr * rule.weight_decay;
    weight -= rule.lr * first / (1 - std::pow(rule.beta1, update)) / (root + rule.eps);
  }
  return weight;
}

template <class Copy>
void check_adamw_pieces(test::Group const& world, sl::Index skipped, bool is_plain) {
  Owned<shardlib_group> const group{sl::to_c(world)};
  std::vector<float> values(211);
  for (float angle = 1; float& value : values) value = std::sin(angle++);
  auto const scale = test::upload(world, std::vector<float>{0.25F});
  AdamWArrays arrays{world, values};
  std::array pieces{shardlib_adamw_piece{}, arrays.piece(skipped)};
  shardlib_adamw_piece& piece = pieces[1];
  piece.copy = arrays.copy.data();
  piece.copy_dtype = static_cast<int>(sl::dtype_of<Copy>);
  if (is_plain) {
    piece.weight_decay = piece.beta1 = piece.beta2 = 0;  // these must not stand for defaults
  } else {
    piece.gradient_scale = scale.data();
  }
  for (pieces[0].update = 1; piece.update <= 3; ++piece.update)
    succeeds(shardlib_adamw_update(group, pieces.data(), pieces.size(), nullptr));

  auto const weights = test::download(world, arrays.weights);
  auto const copies = test::download(world, static_cast<Copy*>(piece.copy), piece.count);
  auto const first = static_cast<std::size_t>(skipped);
  int wrong = 0;
  for (std::size_t i = first; i < values.size(); ++i) {
    double const expected =
        after_three_updates(piece, values[i], values[i] * (is_plain ? 1 : 0.25));
    auto const rounded = static_cast<float>(static_cast<Copy>(weights[i]));
    if (!(std::abs(weights[i] - expected) < 1e-6)) ++wrong;
    if (static_cast<float>(copies[i - first]) != rounded) ++wrong;
  }
  CHECK(wrong == 0);
  CHECK(std::equal(values.begin(), values.begin() + skipped, weights.begin()));
  CHECK(test::download(world, arrays.gradient) == values);
}

}  // namespace

TEST_CASE("C gathers the ranks' notes on the host") {
  for (int const ranks : {1, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      Owned<shardlib_group> const group{sl::to_c(world)};
      std::string const own = "rank " + std::to_string(world.rank()) + ";";
      std::string all(own.size() * static_cast<std::size_t>(ranks), '?');
      succeeds(shardlib_host_all_gather(group, "a note", own.data(), own.size(), all.data()));
      CHECK(all == (ranks == 1 ? "rank 0;" : "rank 0;rank 1;rank 2;"));
      fails(shardlib_host_all_gather(group, "a note", own.data(), own.size(), nullptr),
            SHARDLIB_ERROR_USAGE, {"all"});
    });
  }
}

TEST_CASE("C lends a rank's values and copy of each tensor") {
  for (int const ranks : {1, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      CNet<sl::bf16> net{world};
      std::vector<float> const whole = net.whole(1);
      std::span const listed = net.shards();
      for (std::size_t id = 0; id < listed.size(); ++id) {
        for (auto const array : {SHARDLIB_VALUES, SHARDLIB_COMPUTE_COPY}) {
          LentShard const lent{net.fsdp, id, array};
          DLTensor const& tensor = lent.tensor->dl_tensor;
          CHECK(lent.shard.name == test::net_tensors.at(id).name);
          CHECK((lent.shard.first == listed[id].first && lent.shard.count == listed[id].count));
          CHECK((tensor.ndim == 1 && tensor.shape[0] == lent.shard.count));
          if (lent.shard.count == 0) continue;
          CHECK(tensor.dtype.bits == (array == SHARDLIB_COMPUTE_COPY ? 16 : 32));
          CHECK(tensor.data == lent.shard.data);
          CHECK((tensor.data == listed[id].data) == (array == SHARDLIB_VALUES));
        }
      }
      LentShard const values{net.fsdp, 1, SHARDLIB_VALUES};
      net.fsdp.reset();  // the loan keeps the memory
      for (auto i = static_cast<std::size_t>(values.shard.first); float value : values.read(world))
        CHECK(static_cast<float>(static_cast<sl::bf16>(value)) == whole[i++]);
    });
  }
}

TEST_CASE("C lends only the values of a frozen tensor") {
  test::once_on_ranks(1, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_model> model;
    Owned<shardlib_fsdp> fsdp;
    std::int64_t const size = 37;
    std::size_t id = 0;
    succeeds(shardlib_model_create(&model));
    succeeds(shardlib_model_add_frozen(model, "codes", SHARDLIB_UINT8, 1, &size, &id));
    succeeds(shardlib_fsdp_create(group, model, nullptr, &fsdp));
    open_shards(fsdp);
    LentShard const codes{fsdp, id, SHARDLIB_VALUES};
    CHECK(codes.read<std::uint8_t>(world) == std::vector<std::uint8_t>(37));

    shardlib_shard shard{};
    DLManagedTensor* tensor = nullptr;
    fails(shardlib_fsdp_shard_to_dlpack(fsdp, id, SHARDLIB_COMPUTE_COPY, &shard, &tensor),
          SHARDLIB_ERROR_USAGE, {"codes", "SHARDLIB_VALUES"});
    fails(shardlib_fsdp_shard_to_dlpack(fsdp, id, 3, &shard, &tensor), SHARDLIB_ERROR_USAGE,
          {"shardlib_shard_array"});
    CHECK(shardlib_fsdp_shard_to_dlpack(fsdp, 1, SHARDLIB_VALUES, &shard, &tensor) ==
          SHARDLIB_ERROR_USAGE);
    CHECK(tensor == nullptr);
    fails(shardlib_fsdp_end_access(fsdp, 3, nullptr), SHARDLIB_ERROR_USAGE, {"shardlib_written"});
  });
}

TEST_CASE("the engine sees what a framework has written in a C access") {
  for (int const ranks : {1, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      shardlib_fsdp_options options{};
      options.copying_gather = ranks == 3 ? 1 : 0;
      CNet<sl::bf16> const net{world, options};
      succeeds(shardlib_fsdp_free_gradient_shards(net.fsdp));
      std::size_t const size = net.whole(1).size();
      open_shards(net.fsdp);
      LentShard const values{net.fsdp, 1, SHARDLIB_VALUES};
      LentShard const copy{net.fsdp, 1, SHARDLIB_COMPUTE_COPY};
      values.fill(world, 3.0F);
      succeeds(shardlib_fsdp_end_access(net.fsdp, SHARDLIB_WROTE_VALUES, nullptr));
      CHECK(net.whole(1) == std::vector<float>(size, 3));

      // The copy differs from the values here, to show that it is taken as it was written.
      open_shards(net.fsdp);
      values.fill(world, 4.0F);
      copy.fill(world, static_cast<sl::bf16>(5.0F));
      succeeds(shardlib_fsdp_end_access(net.fsdp, SHARDLIB_WROTE_VALUES_AND_COPIES, nullptr));
      CHECK(net.whole(1) == std::vector<float>(size, 5));

      open_shards(net.fsdp);
      succeeds(shardlib_fsdp_end_access(net.fsdp, SHARDLIB_WROTE_NOTHING, nullptr));
      CHECK(net.whole(1) == std::vector<float>(size, 5));
    });
  }
}

TEST_CASE("C reduces into a framework's slices, and adds to them for as long as it asks") {
  for (int const ranks : {1, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      CNet<> const net{world};
      OwnGradients gradients{net};
      std::vector<std::vector<float>> const weights{net.whole(0), net.whole(1), net.whole(2),
                                                    net.whole(3)};
      std::vector<int> steps;
      for (int const written : {SHARDLIB_WROTE_NOTHING, SHARDLIB_WROTE_VALUES_AND_COPIES,
                                SHARDLIB_WROTE_VALUES, SHARDLIB_WROTE_NOTHING}) {
        int const step = steps.emplace_back(static_cast<int>(steps.size()));
        gradients.backward({world.rank(), step}, step > 0);
        open_shards(net.fsdp);
        CHECK(gradients.error(weights, steps) < 1e-4);
        succeeds(shardlib_fsdp_end_access(net.fsdp, written, nullptr));
      }
      gradients.backward({world.rank(), 7}, false);
      open_shards(net.fsdp);
      CHECK(gradients.error(weights, {7}) < 1e-4);
    });
  }
}

TEST_CASE("C keeps a model's own gradient shards and a framework's apart") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const refused = [](int status, std::string_view part) {
      fails(status, SHARDLIB_ERROR_USAGE, {part});
    };
    CNet<> const net{world};
    refused(shardlib_fsdp_finish_backward_into(net.fsdp, 0, nullptr, 0, nullptr), "its own");
    refused(shardlib_fsdp_end_access(net.fsdp, SHARDLIB_WROTE_NOTHING, nullptr), "end_write");
    Owned<shardlib_optimizer> optimizer;
    succeeds(shardlib_optimizer_create(net.fsdp, nullptr, &optimizer));
    refused(shardlib_fsdp_free_gradient_shards(net.fsdp), "an optimizer");
    optimizer.reset();

    succeeds(shardlib_fsdp_free_gradient_shards(net.fsdp));
    shardlib_optimizer later{};
    shardlib_updater updater{};
    refused(shardlib_optimizer_create(net.fsdp, nullptr, &later), "has freed");
    refused(shardlib_updater_create(net.fsdp, nullptr, &updater), "has freed");
    refused(shardlib_fsdp_begin_no_sync(net.fsdp), "no_sync");
    succeeds(shardlib_fsdp_acquire_gradients(net.fsdp, 0, nullptr));
    refused(shardlib_fsdp_finish_backward(net.fsdp, 0, nullptr), "finish_backward_into");
    refused(shardlib_fsdp_finish_backward_into(net.fsdp, 0, nullptr, 0, nullptr), "null");
  });
}

TEST_CASE("C's AdamW follows the formula on pieces of any alignment, and writes each copy") {
  test::once_on_ranks(1, [](test::Group& world) {
    for (sl::Index const skipped : {0, 3}) {
      check_adamw_pieces<sl::bf16>(world, skipped, false);
      check_adamw_pieces<sl::fp16>(world, skipped, false);
      check_adamw_pieces<float>(world, skipped, true);
    }
  });
}

TEST_CASE("C's AdamW gives the same bits on a group with threads") {
  test::once_on_ranks(1, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_group> threaded;
    succeeds(shardlib_group_with_threads(group, 3, &threaded));
    std::vector<float> values(150'001);
    for (float angle = 1; float& value : values) value = std::sin(angle++);
    auto const updated_on = [&](shardlib_group on) {
      AdamWArrays arrays{world, values};
      shardlib_adamw_piece const piece = arrays.piece(0);
      succeeds(shardlib_adamw_update(on, &piece, 1, nullptr));
      return test::download(world, arrays.weights);
    };
    std::vector<float> const expected = updated_on(group);
    CHECK(expected.back() != values.back());
    CHECK(updated_on(threaded) == expected);
  });
}

TEST_CASE("one bad piece keeps C's AdamW from writing any") {
  test::once_on_ranks(1, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    std::vector<float> const values(19, 1);
    AdamWArrays arrays{world, values};
    auto const refuses = [&](std::string_view part, void (*spoil)(shardlib_adamw_piece&)) {
      std::array pieces{arrays.piece(0), arrays.piece(0)};
      spoil(pieces[1]);
      fails(shardlib_adamw_update(group, pieces.data(), pieces.size(), nullptr),
            SHARDLIB_ERROR_USAGE, {part});
      CHECK(test::download(world, arrays.weights) == values);
    };
    refuses("updates from 1", [](shardlib_adamw_piece& piece) { piece.update = 0; });
    refuses("-1 elements", [](shardlib_adamw_piece& piece) { piece.count = -1; });
    refuses("beta2", [](shardlib_adamw_piece& piece) { piece.beta2 = 1; });
    refuses("exp_avg", [](shardlib_adamw_piece& piece) { piece.exp_avg = nullptr; });
    refuses("pieces[i]", [](shardlib_adamw_piece& piece) { piece.reserved[3] = 1; });
    succeeds(shardlib_adamw_update(group, nullptr, 0, nullptr));
  });
}
