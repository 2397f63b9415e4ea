#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/embedding/lookup_output.hpp>
#include <shardlib/embedding/sharded_tables.hpp>

#include <memory>

namespace shardlib {
namespace detail {

template <class Place>
class Asker;
template <class Place>
class Owner;
template <class Place>
struct OpenIdBatch;

}  // namespace detail

/// Every rank gives the same options.
struct LookupOptions {
  /// It has no backward, and changes no table with open ids: an id that one lacks gets zeros.
  bool evaluation = false;
};

/// One micro-batch on its way through sharded tables. It keeps its memory from one to the next, so
/// reuse it; to overlap the next batch with this one, use two. The tables must outlive it.
///
/// Every rank makes the same calls in the same order, with or without data. See Note [Routing]
/// in routing.hpp.
template <class Place = Cpu>
class Lookup {
 public:
  /// Not collective. Its buffers grow with the first batches.
  explicit Lookup(ShardedTables<Place>& tables, LookupOptions const& options = {});
  ~Lookup();

  /// Collective. `send_ids`, `look_up` and `return_rows` at once.
  Embeddings<float const> forward(KeyedJagged const& input, StreamRef<Place> stream = {}) {
    send_after(input, &stream);
    look_up();
    return return_rows(stream);
  }

  /// Collective. Checks the ids, and sends each to its owner. Arrays in a GPU's memory are read
  /// after the work queued on `stream`. The host waits once, for the sizes of the requests, and the
  /// input may then be freed. Owners start to fill their caches with the rows.
  /// @throws UsageError or ShapeError on every rank, if any has a bad input, or if open ids do not
  /// fit. The tables do not change, but this lookup's earlier micro-batch can go no further.
  void send_ids(KeyedJagged const& input, StreamRef<Place> stream) { send_ahead(input, &stream); }

  /// Collective. The same, for an input that is all in host memory. Open ids are admitted after
  /// any reading of the shards that is queued on the group's stream.
  void send_ids(KeyedJagged const& input) { send_ahead(input, nullptr); }

  /// Queues this rank's answers to the requests that it has had. It does not communicate.
  void look_up();

  /// Collective. Returns the output, for work on `stream` until this lookup next returns rows. If
  /// the tables have changed since `look_up`, that is done again.
  Embeddings<float const> return_rows(StreamRef<Place> stream = {});

  /// Where the gradient of the micro-batch's mean loss goes, laid out like the output. It is zeroed
  /// on `stream`. Write it there, before `backward`. This does not communicate.
  Embeddings<float> gradients(StreamRef<Place> stream = {});

  /// Collective. Sends the gradients to the owners of their rows, where they wait for the step.
  /// It reads them after the work queued on `stream`. The host does not wait.
  void backward(StreamRef<Place> stream = {});

  /// The bytes that it holds in the placement's memory.
  [[nodiscard]] std::size_t bytes() const;

 private:
  /// How far the micro-batch has come. Each call needs at least the phase before its own.
  enum class Phase : std::uint8_t { empty, sent, answered, returned, lent };

  void require(Phase least, char const* call, char const* earlier) const {
    if (phase_ < least)
      throw UsageError("`", call, "` has nothing to work on. Call `", earlier, "` first.");
  }

  void require_training(char const* call) const {
    if (options_.evaluation)
      throw UsageError("a lookup for evaluation has no `", call,
                       "`. Use another one for training.");
  }

  void send_after(KeyedJagged const& input, StreamRef<Place> const* stream);
  /// The same, when other work may come before `look_up`.
  void send_ahead(KeyedJagged const& input, StreamRef<Place> const* stream);
  /// Admission writes rows that `stream` may still be reading, after a `begin_access`.
  void follow_readers(StreamRef<Place> stream);
  /// Collective. Turns the open ids that have come into rows.
  void take_open_ids();

  ShardedTables<Place>& tables_;
  LookupOptions options_;
  StreamRef<Place> side_;
  Phase phase_ = Phase::empty;
  /// The version of the tables' weights that the answers were read from.
  Index answered_version_ = 0;
  std::unique_ptr<detail::Asker<Place>> asker_;
  std::unique_ptr<detail::Owner<Place>> owner_;
  std::unique_ptr<detail::OpenIdBatch<Place>> open_ids_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/lookup.ipp>
#endif
