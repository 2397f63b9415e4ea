#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/tensor/create.hpp>

#include <algorithm>
#include <numeric>
#include <random>

#include "checkpoint/strided_file.hpp"
#include "support/harness.hpp"

namespace test::reading {
namespace {

struct Dice {
  std::mt19937 engine{7};

  Index below(Index end) { return static_cast<Index>(engine() % static_cast<unsigned>(end)); }

  sl::Box box_in(sl::Box const& whole) {
    sl::Box box = whole;
    for (int dim = 0; dim < box.sizes.ndim(); ++dim) {
      if (below(3) == 0) continue;
      Index const skipped = below(whole.sizes[dim]);
      box.offsets[dim] += skipped;
      box.sizes[dim] = 1 + below(whole.sizes[dim] - skipped);
    }
    return box;
  }

  /// Dense strides, with the dimensions in any order.
  sl::Shape permuted_strides(sl::Shape const& sizes) {
    std::vector<int> order(static_cast<std::size_t>(sizes.ndim()));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, engine);
    sl::Shape strides = sizes;
    Index stride = 1;
    for (int const dim : order) strides[dim] = std::exchange(stride, stride * sizes[dim]);
    return strides;
  }
};

/// Whether each element of a piece holds its row-major position in a tensor of `shape`.
template <class T>
bool holds_positions(sl::Piece const& piece, sl::Shape const& shape) {
  sl::Shape const& sizes = piece.box.sizes;
  for (Index i = 0, count = sizes.numel(); i < count; ++i) {
    Index at = 0;
    Index rest = i;
    for (int dim = sizes.ndim() - 1; dim >= 0; rest /= sizes[dim--])
      at += rest % sizes[dim] * piece.strides[dim];
    if (static_cast<T const*>(piece.data)[at] != static_cast<T>(piece.box.global_index(shape, i)))
      return false;
  }
  return true;
}

TEST_CASE_FIXTURE(ScratchFolder, "boxes are read under any strides, within any budget") {
  Dice dice;
  for (int round = 0; round < 400; ++round) {
    sl::Box whole = sl::Box::whole(sl::Shape::origin(static_cast<int>(dice.below(5))));
    for (int dim = 0; dim < whole.sizes.ndim(); ++dim) {
      whole.offsets[dim] = dice.below(3);
      whole.sizes[dim] = 1 + dice.below(7);
    }
    sl::Shape strides = dice.permuted_strides(whole.sizes);
    for (int dim = 0; dim < strides.ndim(); ++dim) {
      // Expanded, overlapping, stepped, and sliced from far longer rows.
      std::array const changed{Index{0}, Index{1}, 3 * strides[dim], 3100 + dice.below(4000)};
      if (dice.below(2) == 0) strides[dim] = changed[static_cast<std::size_t>(dice.below(4))];
    }
    StridedFile file{path() / "storage", whole, strides};
    std::vector<std::vector<std::int32_t>> arrays(static_cast<std::size_t>(1 + dice.below(4)));
    std::vector<sl::Piece> wanted;
    for (auto& array : arrays) {
      sl::Box const box = dice.box_in(whole);
      array.assign(static_cast<std::size_t>(box.numel()), -1);
      wanted.push_back({box, array.data(), sl::DType::int32});
    }
    Index const most = Index{2} << dice.below(14);
    file.read(wanted, most, static_cast<int>(dice.below(4)));
    CAPTURE(round);
    for (std::size_t i = 0; i < wanted.size(); ++i)
      CHECK(arrays[i] == file.expected(wanted[i].box));
    CHECK(std::ssize(file.buffer) * 2 <= most);
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "a tile that is transposed is tall, even if rows are long") {
  sl::Box const whole = sl::Box::whole({64, 1 << 14});
  StridedFile file{path() / "storage", whole, {1 << 14, 1}};
  std::vector<std::int32_t> values(1 << 20);
  sl::Piece const by_columns{whole, values.data(), sl::DType::int32, sl::Memory::host,
                             true,  {1, 64}};
  for (sl::Box const& tile : file.read({by_columns}, 1 << 19, 0))
    CHECK(tile.sizes == sl::Shape{64, 1 << 13});
  CHECK(values[64 * 9000 + 5] == 5 * (1 << 14) + 9000);
}

/// A tensor of several chunks, whose elements are their positions, as a checkpoint and a plain
/// file.
struct Positions : ScratchFolder {
  Positions() {
    std::vector<float> values(static_cast<std::size_t>(shape.numel()));
    std::iota(values.begin(), values.end(), 0.0F);
    put(path() / "plain", file_with({{"t", "F32", to_string(shape), raw(values)}}));
    once_on_ranks(2, [&](Group& group) {
      auto tensor = sl::zeros<float>(group, sl::ChunkSpec{1}, shape, {.name = "t"});
      sl::load(group, path() / "plain", tensor);
      sl::save(group, path() / "checked", tensor);
    });
  }

  sl::Shape shape{5, 23, 2503};
};

TEST_CASE_FIXTURE(Positions, "pieces with any strides are filled, with and without checksums") {
  Dice dice;
  for (int round = 0; round < 40; ++round) {
    sl::TensorFiles const files{path() / (round % 2 == 0 ? "plain" : "checked")};
    bool const converts = dice.below(3) == 0;
    std::vector<std::vector<double>> arrays(static_cast<std::size_t>(1 + dice.below(3)));
    std::vector<sl::Piece> wanted;
    for (auto& array : arrays) {
      sl::Box const box = dice.box_in(sl::Box::whole(shape));
      array.resize(static_cast<std::size_t>(box.numel()));
      wanted.push_back({box, array.data(), converts ? sl::DType::float64 : sl::DType::float32});
      if (dice.below(2) == 0) wanted.back().strides = dice.permuted_strides(box.sizes);
    }
    sl::detail::FileReader{sl::detail::tensor_index_of(files), std::size_t{4096} << dice.below(11)}
        .read(files.at("t"), wanted);
    CAPTURE(round);
    for (sl::Piece const& piece : wanted)
      CHECK((converts ? holds_positions<double> : holds_positions<float>)(piece, shape));
  }
}

TEST_CASE_FIXTURE(Positions, "a box is read, and only the chunks that it meets are checked") {
  sl::TensorFiles const files{path() / "checked"};
  sl::Box const corner{{0, 10, 2500}, {2, 4, 3}};
  std::vector<float> values(24);
  auto const read = [&](sl::Box const& box) {
    return [&files, &values, box] { files.read_box("t", box, std::span{values}); };
  };
  check_throws<sl::ShapeError>(read({{0, 20, 0}, {2, 4, 3}}), {"'t'", "[2, 4, 3] at [0, 20, 0]"});
  check_throws<sl::ShapeError>(read({{0, 0}, {2, 12}}), {"[5, 23, 2503]"});
  check_throws<sl::ShapeError>(read({{0, 0, 0}, {1, 1, 5}}), {"24 values"});
  files.read_box("t", sl::Box{{5, 0, 0}, {0, 1, 1}}, std::span<float>{});

  fs::path const last = files.path() / sl::detail::shard_file_name(1, 0, 1);
  std::string content = content_of(last);
  content.back() ^= 1;
  put(last, content);
  read(corner)();
  CHECK(holds_positions<float>({corner, values.data(), sl::DType::float32}, shape));
  check_throws<sl::FileError>(read({{3, 19, 0}, {2, 4, 3}}), {"'t'", "damaged"});
}

}  // namespace
}  // namespace test::reading
