// The library's passes over a GPU's memory, on one rank. bandwidth.cu times them, and a test traces
// their addresses on the double.
#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/wire_buffer.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/experts.hpp>
#include <shardlib/parallel/lookup.hpp>

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpu_passes {

using sl::Index;
using World = sl::Group<sl::Cuda>;

/// The shares of a copy's bandwidth to aim at.
inline constexpr double for_arrays = 0.85;
inline constexpr double for_rows = 0.6;
inline constexpr double for_time_alone = 0;

/// All of its work is on the group's side stream, since that of tables has to be.
struct Pass {
  std::string name;
  double target;
  /// What it must read and write, without ids and other small arrays.
  Index bytes;
  std::function<void()> work;
  /// It comes before each `work`.
  std::function<void()> prepare = [] {};
};

using Visit = std::function<void(Pass const&)>;

/// Zeros would flatter a pass: they draw less power, and take other paths in a root or a division.
template <class T>
struct Randomise {
  T* values;
  sl::RandomKey key;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const { values[i] = static_cast<T>(key.normal(i)); }
};

/// Leaps through [0, limit). If that is a power of two, no id comes twice before all have come.
struct ScatterIds {
  Index* ids;
  Index limit;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const { ids[i] = i * 40'503 % limit; }
};

class Passes {
 public:
  /// The large arrays have `count` elements, a power of two from 2^15, less `trim` in each row.
  Passes(World const& world, Index count, Index trim, Visit visit)
      : world_{world},
        stream_{world.side_stream()},
        count_{count},
        trim_{trim},
        visit_{std::move(visit)} {}

  void visit_all() {
    reductions();
    dense_step(sl::BlockCodec::none);
    dense_step(sl::BlockCodec::int8);
    token_lookup();
    cross_entropy();
    experts();
    table_step();
    for (auto const wire : {sl::Wire::bf16, sl::Wire::fp8_rowwise, sl::Wire::int8, sl::Wire::mx4})
      row_codec(wire);
  }

 private:
  struct Matrix {
    Index rows;
    Index width;

    [[nodiscard]] Index size() const { return rows * width; }
  };

  [[nodiscard]] Matrix rows_of(Index width) const { return {count_ / width, width - trim_}; }
  [[nodiscard]] Matrix token_rows() const { return rows_of(1024); }
  [[nodiscard]] Matrix table_rows() const { return rows_of(128); }

  template <class T>
  void randomise(T* values, Index count) {
    sl::for_each(stream_, count, Randomise<T>{values, sl::RandomKey{0, "values"}.fork(draws_++)});
  }

  template <class T>
  sl::Buffer<T, sl::Cuda> random(Index count) {
    sl::Buffer<T, sl::Cuda> values{count, stream_};
    randomise(values.data(), count);
    return values;
  }

  sl::Buffer<Index, sl::Cuda> scattered_ids(Index count, Index limit) {
    sl::Buffer<Index, sl::Cuda> ids{count, stream_};
    sl::for_each(stream_, count, ScatterIds{ids.data(), limit});
    return ids;
  }

  void require_applied(sl::Optimizer<sl::Cuda>& optimizer) const {
    if (auto const last = optimizer.last_report(stream_).read();
        last.skipped || last.clip_factor >= 1) {
      throw std::logic_error{"the last update did not clip and apply its gradients"};
    }
  }

  void reductions() {
    auto const wide = random<float>(count_);
    auto const narrow = random<sl::bf16>(count_);
    visit_({"fold", for_arrays, (2 + 4 + 4) * count_, [&] {
              world_.reduce_scatter<sl::Ordered>(narrow, wide, {.accumulate = true}, stream_);
            }});
    visit_({"cast and fold", for_arrays, ((2 + 4) + (4 + 4 + 4)) * count_, [&] {
              world_.reduce_scatter<sl::Native, float>(narrow, wide, {.accumulate = true}, stream_);
            }});
  }

  void dense_step(sl::BlockCodec codec) {
    Matrix const tensors = rows_of(count_ / 32);
    sl::Model model;
    for (Index i = 0; i < tensors.rows; ++i)
      model.add(std::to_string(i), {tensors.width}, sl::init::Normal{0, 0.02});
    sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, sl::Cuda> fsdp{
        world_, model, sl::wrap::None{}, {.gather_codec = codec}};
    sl::AdamW adamw{fsdp};
    auto const backward = [&] {
      fsdp.backward(fsdp.root(), stream_, [&](auto /*parameters*/, auto unit) {
        randomise(unit.flat().data(), std::ssize(unit.flat()));
      });
    };
    auto const measure = [&] { sl::measure(adamw, stream_); };
    auto const update = [&] { sl::apply(adamw, sl::Clip<sl::L2>{1}, stream_); };
    auto const before_update = [&] { backward(), measure(); };
    if (codec == sl::BlockCodec::none) {
      visit_({"norm", for_arrays, 4 * count_, measure,
              [&] { backward(), fsdp.begin_access(stream_); }});
      visit_({"AdamW", for_arrays, (16 + 12 + 2) * count_, update, before_update});
    } else {
      auto const gather = [&] { fsdp.forward(fsdp.root(), stream_, [](auto /*parameters*/) {}); };
      visit_({"AdamW and encode", for_arrays, (16 + 12 + 1) * count_, update, before_update});
      visit_({"decode", for_arrays, (1 + 2) * count_, gather, [&] { before_update(), update(); }});
    }
    require_applied(adamw);
  }

  void token_lookup() {
    Matrix const shape = token_rows();
    sl::SplitLookup lookup{world_, {shape.rows, shape.rows}, {.width = shape.width}};
    auto const ids = scattered_ids(shape.rows, shape.rows);
    auto const table = random<sl::bf16>(shape.size());
    auto const rows = random<sl::bf16>(shape.size());
    visit_({"token lookup", for_rows, 4 * shape.size(),
            [&] { lookup.forward(table, ids, rows, stream_); }});
    visit_({"token lookup's gradient", for_rows, 4 * shape.size(),
            [&] { lookup.backward(ids, rows, table, {}, stream_); }});
  }

  void cross_entropy() {
    Matrix const shape = rows_of(std::min<Index>(count_ / 8, 32'768));
    sl::SplitCrossEntropy loss{world_, {shape.width, shape.rows}};
    auto const targets = scattered_ids(shape.rows, shape.width);
    auto const logits = random<sl::bf16>(shape.size());
    auto const gradient = random<sl::bf16>(shape.size());
    auto const forward = [&] { loss.forward(logits, targets, {}, stream_); };
    visit_({"cross-entropy", for_rows, 2 * shape.size(), forward});
    visit_({"cross-entropy's gradient", for_rows, 4 * shape.size(),
            [&] { loss.backward(logits, gradient, {}, stream_); }, forward});
  }

  void experts() {
    constexpr Index expert_count = 8;
    constexpr Index top_k = 2;
    Matrix const choices = token_rows();
    sl::ExpertDispatcher dispatcher{world_,
                                    {expert_count, top_k, choices.width, choices.rows / top_k,
                                     choices.rows, sl::DType::bfloat16}};
    sl::ExpertRouting routing = dispatcher.make_routing();
    auto const ids = scattered_ids(choices.rows, expert_count);
    auto const weights = random<float>(choices.rows);
    auto const weight_gradient = random<float>(choices.rows);
    auto const tokens = random<sl::bf16>(choices.size() / top_k);
    auto const rows = random<sl::bf16>(choices.size());
    auto const kept = random<sl::bf16>(choices.size());
    auto const bytes = static_cast<Index>(tokens.bytes() + rows.bytes());
    visit_(
        {"routing of tokens", for_time_alone, 0, [&] { dispatcher.route(routing, ids, stream_); }});
    visit_({"dispatch", for_rows, bytes,
            [&] { dispatcher.dispatch(routing, tokens, rows, stream_); }});
    visit_({"combine", for_rows, bytes,
            [&] { dispatcher.combine(routing, rows, weights, tokens, {}, stream_); }});
    visit_({"combine's gradients", for_rows, 2 * bytes, [&] {
              dispatcher.combine_backward(routing, tokens, weights, kept, rows, weight_gradient,
                                          stream_);
            }});
  }

  /// A batch uses a quarter of the table's rows, each once, in bags of four.
  void table_step() {
    constexpr Index length = 4;
    Matrix const shape = table_rows();
    std::vector<std::string> const keys{"table"};
    sl::ShardedTables<sl::Cuda> tables{
        world_,
        {{.name = keys[0], .rows = shape.rows, .width = shape.width}},
        {.ranks = 1, .tables = {{keys[0], sl::TableSharding::row_wise}}}};
    sl::SparseOptimizer adagrad{tables};
    sl::Lookup lookup{tables};
    auto const ids = scattered_ids(shape.rows / 4, shape.rows);
    std::vector const lengths(static_cast<std::size_t>(ids.size() / length), length);
    auto const send = [&] { lookup.send_ids({keys, lengths, ids}, stream_); };
    auto const look_up = [&] { lookup.look_up(); };
    auto const backward = [&] {
      tables.clear_gradients(stream_);
      lookup.forward({keys, lengths, ids}, stream_);
      auto const gradient = lookup.gradients(stream_).pooled();
      randomise(gradient.data(), gradient.size());
      lookup.backward(stream_);
    };
    auto const group_by_row = [&] { tables.begin_access(stream_); };
    auto const measure = [&] { sl::measure(adagrad, stream_); };
    auto const update = [&] { sl::apply(adagrad, sl::Clip<sl::L2>{1}, stream_); };
    Index const of_rows = 4 * shape.width * ids.size();
    visit_({"routing of ids", for_time_alone, 0, send});
    visit_({"lookup of rows", for_rows, of_rows + of_rows / length, look_up, send});
    visit_({"sort of gradients", for_time_alone, 0, group_by_row, backward});
    // The rows of a bag lie apart, so each reads the bag's gradient anew.
    visit_({"norm of rows", for_rows, of_rows, measure, [&] { backward(), group_by_row(); }});
    visit_({"update of rows", for_rows, 3 * of_rows, update, [&] { backward(), measure(); }});
    require_applied(adagrad);
  }

  /// Rows are summed as floats, here from one term each, and are then encoded.
  void row_codec(sl::Wire wire) {
    Matrix const shape = table_rows();
    auto const values = random<float>(shape.size());
    sl::detail::WireBuffer<sl::Cuda> buffer{world_};
    auto const& parcel =
        buffer.parcels.emplace_back(sl::detail::Parcel{0, shape.rows, shape.width, true});
    buffer.lay_out({wire}, true);
    sl::RowSums const sums{
        values.data(), sl::DType::float32, shape.width, shape.width, nullptr, nullptr, nullptr, 0};
    Index const plain = 4 * shape.size();
    Index const coded = shape.rows * sl::detail::encoded_row_bytes({wire}, shape.width);
    std::string const name{to_string(wire)};
    visit_({"rows to " + name, for_rows, 3 * plain + coded,
            [&] { buffer.write(parcel, sums), buffer.flush(); }});
    visit_({"rows from " + name, for_rows, plain + coded,
            [&] { buffer.read(parcel, values.data()), buffer.flush(); }});
  }

  World world_;
  sl::Cuda::StreamRef stream_;
  Index count_;
  Index trim_;
  Visit visit_;
  Index draws_ = 0;
};

}  // namespace gpu_passes
