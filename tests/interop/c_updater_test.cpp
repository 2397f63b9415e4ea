#include "interop/c_support.hpp"

namespace {

using test::CNet;
using test::NetBatch;
using test::Owned;
using test::succeeds;

/// Lion on the host, for one element.
void lion(float& weight, float& moment, float gradient) {
  float const direction = 0.5F * moment + 0.5F * gradient;
  weight -= direction > 0 ? 0.125F : direction < 0 ? -0.125F : 0.0F;
  moment = 0.75F * moment + 0.25F * gradient;
}

/// The callback of an updater. It keeps the gradients that it was given.
struct OwnLion {
  test::Group world;
  std::vector<std::size_t> ids{};
  std::vector<std::pair<sl::Index, std::vector<float>>> gradients{};
  std::int64_t last_update = 0;

  static void update(void* context, shardlib_parameter const* parameters, std::size_t count,
                     std::int64_t number, void* /*stream*/) {
    auto& self = *static_cast<OwnLion*>(context);
    self = {self.world, {}, {}, number};
    for (shardlib_parameter const& each : std::span{parameters, count}) {
      CHECK(each.shard->name == test::net_tensors.at(each.id).name);
      auto weights = test::download(self.world, each.weights, each.count);
      auto moments = test::download(self.world, each.state[0], each.count);
      auto const gradient = test::download(self.world, each.gradient, each.count);
      for (std::size_t i = 0; i < weights.size(); ++i) lion(weights[i], moments[i], gradient[i]);
      test::upload(self.world, each.weights, weights);
      test::upload(self.world, each.state[0], moments);
      self.world.synchronize(self.world.stream());
      self.ids.push_back(each.id);
      self.gradients.emplace_back(each.shard->first, gradient);
    }
  }
};

shardlib_updater make_lion(shardlib_fsdp fsdp, double max_norm) {
  char const* const moment = "exp_avg";
  shardlib_updater_options options{};
  options.state_names = &moment;
  options.state_count = 1;
  options.clip.max_norm = max_norm;
  shardlib_updater updater{};
  succeeds(shardlib_updater_create(fsdp, &options, &updater));
  return updater;
}

}  // namespace

TEST_CASE("a C updater gets clipped means, and the engine sees what it writes") {
  for (int const ranks : {1, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      CNet<sl::bf16> const net{world};
      Owned<shardlib_updater> const updater{make_lion(net.fsdp, 2)};
      Owned<shardlib_scaler> scaler;
      shardlib_scaler_options const scaling{16, 0, 0, 0, {}};
      succeeds(shardlib_scaler_create(net.group, &scaling, &scaler));
      succeeds(shardlib_updater_use_scaler(updater, &scaler));
      scaler.reset();  // the updater keeps it
      succeeds(shardlib_fsdp_set_frozen(net.fsdp, "h.1.bias"));
      OwnLion own{world};
      shardlib_step_report report{};
      for (int step = 0; step < 2; ++step) {
        std::vector<std::vector<float>> before;
        std::vector<std::vector<double>> means;
        double const total = ranks * (ranks + 3) / 2.0;
        double squares = 0;
        for (std::size_t id = 0; id < 3; ++id) {
          auto const& weights = before.emplace_back(net.whole(id));
          for (std::size_t i = 0; double& mean : means.emplace_back(weights.size())) {
            for (int rank = 0; rank < ranks; ++rank) {
              NetBatch const batch{rank, step};
              auto const given = static_cast<sl::bf16>(batch.gradient(id, i, weights[i]));
              mean += batch.weight() * static_cast<float>(given) / total;
            }
            squares += mean * mean;
            ++i;
          }
        }
        net.backward({world.rank(), step, 16});
        succeeds(shardlib_updater_step(updater, OwnLion::update, &own, nullptr, &report));
        CHECK((report.updates == step + 1 && own.last_update == step + 1));
        CHECK((report.total_weight == total &&
               report.grad_norm == doctest::Approx(std::sqrt(squares))));
        CHECK(own.ids == std::vector<std::size_t>{0, 1, 2});
        double worst = 0;
        for (std::size_t id = 0; id < own.gradients.size(); ++id) {
          for (auto i = static_cast<std::size_t>(own.gradients[id].first);
               float const given : own.gradients[id].second)
            worst = std::max(worst, std::abs(given - means[id][i++] * 2 / std::sqrt(squares)));
          CHECK(net.whole(id) != before[id]);
        }
        CHECK(worst < 1e-6);
      }

      auto const trained = net.bytes();
      net.backward({world.rank(), 0, INFINITY});
      succeeds(shardlib_updater_step(updater, OwnLion::update, &own, nullptr, &report));
      CHECK((report.skipped == 1 && report.updates == 2 && net.bytes() == trained));
      net.backward({world.rank(), 0});
      succeeds(shardlib_updater_discard(updater, nullptr));
      succeeds(shardlib_updater_step(updater, OwnLion::update, &own, nullptr, &report));
      CHECK((report.skipped == 1 && report.total_weight == 0 && report.loss_scale == 8));
    });
  }
}

TEST_CASE("a C updater follows a plain loop through a resume on other ranks") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "lion";
  for (int const ranks : {2, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      shardlib_fsdp_options sharding{};
      sharding.offload = ranks == 3 ? 1 : 0;
      CNet<> const net{world, sharding};
      Owned<shardlib_updater> const updater{make_lion(net.fsdp, 0)};
      Owned<shardlib_state> const state{net.state()};
      succeeds(shardlib_state_add_updater(state, updater));
      std::vector<float> expected = net.whole(1);
      if (ranks == 3) succeeds(shardlib_load(state, folder.c_str(), nullptr));
      OwnLion own{world};
      int const last = ranks == 3 ? 6 : 3;
      for (int step = last - 3; step < last; ++step) {
        if (world.rank() == 0) {
          net.backward({0, step});
        } else {
          net.backward({-2, step});  // it weighs nothing
        }
        succeeds(shardlib_updater_step(updater, OwnLion::update, &own, nullptr, nullptr));
      }
      for (std::size_t i = 0; i < expected.size(); ++i) {
        float moment = 0;
        for (int step = 0; step < last; ++step)
          lion(expected[i], moment, NetBatch{0, step}.gradient(1, i, expected[i]));
      }
      CHECK((net.whole(1) == expected && own.last_update == last));
      succeeds(shardlib_save(state, folder.c_str(), nullptr));
    });
  }
}

TEST_CASE("a C updater's checkpoint keeps what was frozen") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "frozen";
  test::once_on_ranks(2, [&](test::Group& world) {
    CNet<> const net{world};
    Owned<shardlib_updater> const updater{make_lion(net.fsdp, 0)};
    Owned<shardlib_state> const state{net.state()};
    succeeds(shardlib_state_add_updater(state, updater));
    succeeds(shardlib_fsdp_set_frozen(net.fsdp, "h.1.bias"));
    succeeds(shardlib_save(state, folder.c_str(), nullptr));
    succeeds(shardlib_fsdp_set_frozen(net.fsdp, nullptr));
    succeeds(shardlib_load(state, folder.c_str(), nullptr));

    std::vector<float> const trained = net.whole(2);
    std::vector<float> const frozen = net.whole(3);
    OwnLion own{world};
    net.backward({world.rank(), 0});
    succeeds(shardlib_updater_step(updater, OwnLion::update, &own, nullptr, nullptr));
    CHECK(net.whole(2) != trained);
    CHECK(net.whole(3) == frozen);
  });
}
