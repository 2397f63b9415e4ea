// Random chains of rules, against the same edits of dense arrays.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <deque>
#include <map>
#include <set>

#include "support/layouts.hpp"

namespace test::chains {
namespace {

using Coordinates = std::vector<Index>;

struct Dense {
  /// Each element is what `value_at` gives for its coordinates.
  Dense(Coordinates extents, std::function<Index(Coordinates)> const& value_at)
      : shape{std::move(extents)} {
    for (Index i = 0; i < sl::Shape{shape}.numel(); ++i) {
      Coordinates where = shape;
      Index rest = i;
      for (std::size_t dim = shape.size(); dim-- > 0; rest /= shape[dim])
        where[dim] = rest % shape[dim];
      values.push_back(value_at(where));
    }
  }

  [[nodiscard]] Index at(Coordinates const& where) const {
    Index position = 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      if (where[dim] < 0 || where[dim] >= shape[dim]) return 0;
      position = position * shape[dim] + where[dim];
    }
    return values[position];
  }

  /// Zeros fill what lies outside.
  [[nodiscard]] Dense window(int dim, Index begin, Index size) const {
    Coordinates extents = shape;
    extents[dim] = size;
    return {extents, [&](Coordinates where) {
              where[dim] += begin;
              return at(where);
            }};
  }

  Coordinates shape;
  std::vector<Index> values;
};

Coordinates with_dimension(Coordinates list, int dim, Index value) {
  list.insert(list.begin() + dim, value);
  return list;
}

Coordinates without_dimension(Coordinates list, int dim) {
  list.erase(list.begin() + dim);
  return list;
}

/// The elements of all held tensors are numbered from 1.
struct Numbered {
  Index first;
  SHARDLIB_HOST_DEVICE Index operator()(sl::RandomKey /*key*/, Index i) const { return first + i; }
};

class Chain {
 public:
  explicit Chain(unsigned seed) : random_{seed} {
    Index next = 1;
    for (int i = 0; i < 4; ++i) {
      sl::Shape const shape = random_.shape(4);
      held.push_back({name(), shape});
      stored.try_emplace(held.back().name, Coordinates(shape.begin(), shape.end()),
                         [&](Coordinates const&) { return next++; });
    }
    for (int step = 0; step < 9 && !stored.empty(); ++step) add_step();
  }

  [[nodiscard]] sl::State around(sl::State state) const {
    for (auto const& view : views_) state = view(state);
    return state;
  }

  std::vector<sl::TensorInfo> held;
  std::map<std::string, Dense> stored;

 private:
  using Named = std::pair<std::string, Dense>;

  std::string name() { return 't' + std::to_string(names_++); }
  int below(Index limit) { return static_cast<int>(random_.below(limit)); }
  void rule(std::function<void(sl::Listing&)> const& edit) {
    views_.emplace_back([edit](sl::State const& state) { return sl::mapped(state, edit); });
  }

  Named take() {
    auto node = stored.extract(std::next(stored.begin(), below(std::ssize(stored))));
    return {node.key(), node.mapped()};
  }

  void resize(Named& tensor, int dim, Index size) {
    bool const grows = size > tensor.second.shape[dim];
    rule([from = tensor.first, dim, size, grows](sl::Listing& all) {
      grows ? all.pad(from, dim, size) : all.trim(from, dim, size);
    });
    tensor.second = tensor.second.window(dim, 0, size);
  }

  void transpose(Named& tensor, int dim, int other) {
    rule([from = tensor.first, dim, other](sl::Listing& all) { all.transpose(from, dim, other); });
    auto const swapped = [&](Coordinates list) {
      std::swap(list[dim], list[other]);
      return list;
    };
    tensor.second = Dense{swapped(tensor.second.shape), [&](Coordinates const& where) {
                            return tensor.second.at(swapped(where));
                          }};
  }

  void split(Named const& tensor, int dim) {
    Index const extent = tensor.second.shape[dim];
    sl::Range const middle = random_.range_in(extent);
    std::vector<sl::SplitPart> const parts{
        {name(), middle.begin}, name(), {name(), extent - middle.end}};
    rule([from = tensor.first, dim, parts](sl::Listing& all) { all.split(from, dim, parts); });
    stored.emplace(parts[0].name, tensor.second.window(dim, 0, middle.begin));
    stored.emplace(parts[1].name, tensor.second.window(dim, middle.begin, middle.size()));
    stored.emplace(parts[2].name, tensor.second.window(dim, middle.end, extent - middle.end));
  }

  void unstack(Named const& tensor, int dim) {
    std::string const stem = name() + '.';
    rule([from = tensor.first, dim, stem](sl::Listing& all) {
      all.unstack(from, dim, stem + "{i}");
    });
    for (Index i = 0; i < tensor.second.shape[dim]; ++i) {
      stored.try_emplace(stem + std::to_string(i), without_dimension(tensor.second.shape, dim),
                         [&](Coordinates const& where) {
                           return tensor.second.at(with_dimension(where, dim, i));
                         });
    }
  }

  Named stack(std::vector<Named> const& parts, int dim) {
    std::string const whole = name();
    for (int i = 0; i < std::ssize(parts); ++i) {
      rule([from = parts[i].first, to = whole + '.' + std::to_string(i)](sl::Listing& all) {
        all.rename(from, to);
      });
    }
    rule([whole, dim](sl::Listing& all) { all.stack(whole + ".{i}", dim, whole); });
    return {whole, Dense{with_dimension(parts[0].second.shape, dim, std::ssize(parts)),
                         [&](Coordinates const& where) {
                           return parts[where[dim]].second.at(without_dimension(where, dim));
                         }}};
  }

  Named join(Named const& a, Named const& b, int dim) {
    std::string const whole = name();
    rule([parts = std::vector{a.first, b.first}, dim, whole](sl::Listing& all) {
      all.join(parts, dim, whole);
    });
    Index const border = a.second.shape[dim];
    Index const total = border + b.second.shape[dim];
    Dense const left = a.second.window(dim, 0, total);
    Dense const right = b.second.window(dim, -border, total);
    return {whole, Dense{left.shape, [&](Coordinates const& where) {
                           return left.at(where) + right.at(where);
                         }}};
  }

  /// Any two can be joined or stacked, once they have been given one shape.
  Named combine(Named a, Named b) {
    if (a.second.shape.size() < b.second.shape.size()) std::swap(a, b);
    auto const ndim = static_cast<int>(a.second.shape.size());
    while (std::ssize(b.second.shape) < ndim) b = stack({b}, below(std::ssize(b.second.shape) + 1));
    int const along = ndim == 0 || (ndim < 5 && below(2) == 0) ? -1 : below(ndim);
    for (int dim = 0; dim < ndim; ++dim) {
      if (dim != along) resize(b, dim, a.second.shape[dim]);
    }
    return along < 0 ? stack({a, b}, below(ndim + 1)) : join(a, b, along);
  }

  void add_step() {
    Named tensor = take();
    auto const ndim = static_cast<int>(tensor.second.shape.size());
    int const dim = ndim == 0 ? 0 : below(ndim);
    int const kind = ndim == 0 ? 0 : below(7);
    if (kind == 2) return split(tensor, dim);
    if (kind == 3 && tensor.second.shape[dim] > 0) return unstack(tensor, dim);
    if (kind <= 1 && !stored.empty()) tensor = combine(tensor, take());
    if (kind == 4) resize(tensor, dim, below(7));
    if (kind >= 5 && ndim > 1) transpose(tensor, dim, (dim + 1 + below(ndim - 1)) % ndim);
    stored.insert(tensor);
    if (below(5) > 0) return;
    views_.emplace_back([](sl::State const& state) { return sl::prefixed("p.", state); });
    for (auto const& [old, dense] : std::exchange(stored, {})) stored.emplace("p." + old, dense);
  }

  RandomShapes random_;
  int names_ = 0;
  std::vector<std::function<sl::State(sl::State const&)>> views_;
};

/// A chain's held tensors, in random layouts.
struct Held {
  Held(Group const& world, Chain const& of, unsigned seed, Index first) : chain{&of} {
    RandomShapes random{seed};
    sl::State all;
    for (auto const& info : of.held) {
      all.add(tensors.emplace_back(
          sl::create<Index>(world, random_spec(random, info.shape, world.size()), info.shape,
                            Numbered{first}, {.name = info.name})));
      first += info.shape.numel();
    }
    state = of.around(all);
  }

  /// Each element has its own number, or zero if it is not stored.
  void check_filled() const {
    std::set<Index> kept;
    for (auto const& named : chain->stored)
      kept.insert(named.second.values.begin(), named.second.values.end());
    Index first = 1;
    Index wrong = 0;
    for (auto const& tensor : tensors) {
      for_each_value(tensor, [&](Index position, Index value) {
        wrong += value != (kept.contains(first + position) ? first + position : 0) ? 1 : 0;
      });
      first += tensor.shape().numel();
    }
    CHECK(wrong == 0);
  }

  Chain const* chain;
  std::deque<sl::ShardedTensor<Index, AnySpec, Place>> tensors;
  sl::State state;
};

void check_files(std::filesystem::path const& path, Chain const& chain) {
  sl::TensorFiles const files{path};
  files.verify();
  CHECK(files.tensors().size() == chain.stored.size());
  for (auto const& [name, dense] : chain.stored) {
    std::vector<Index> values(dense.values.size());
    CHECK(files.at(name).shape == sl::Shape{dense.shape});
    files.read<Index>(name, {0, std::ssize(values)}, values);
    CHECK(values == dense.values);
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "random chains of rules agree with dense arrays, in every use") {
  constexpr Index junk = -10'000;
  std::vector<int> const counts = rank_counts();
  for (unsigned seed = 0; seed < 15; ++seed) {
    CAPTURE(seed);
    Chain const chain{seed};
    auto const folder = path() / std::to_string(seed);
    create_directory(folder);
    once_on_ranks(counts[seed % counts.size()], [&](Group& world) {
      Held const held{world, chain, seed, 1};
      sl::save(world, folder / "saved", seed % 5 == 0 ? sl::FullView{held.state} : held.state);
      sl::export_weights(world, folder / "exported", held.state);
      sl::StateDict const whole = sl::state_dict(world, sl::FullView{held.state});
      for (auto const& named : chain.stored)
        CHECK(download(world, whole.tensors.at(named.first).view<Index>()) == named.second.values);

      Held const from_dict{world, chain, seed + 100, junk};
      sl::load_state_dict(world, sl::state_dict(world, held.state), from_dict.state);
      from_dict.check_filled();

      Held const handed{world, chain, seed + 200, junk};
      sl::Transfer{world, sl::holdings_of(world, held.state), sl::holdings_of(world, handed.state)}
          .run(world.stream());
      handed.check_filled();
    });
    for (char const* const name : {"saved", "exported"}) check_files(folder / name, chain);
    once_on_ranks(counts[(seed + 1) % counts.size()], [&](Group& world) {
      for (char const* const name : {"saved", "exported"}) {
        Held const loaded{world, chain, seed + 300, junk};
        sl::load(world, folder / name, loaded.state, {.staging_bytes = 256});
        loaded.check_filled();
      }
    });
  }
}

}  // namespace
}  // namespace test::chains
