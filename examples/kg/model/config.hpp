#pragma once

#include <array>
#include <cstdint>

#include "kg/data/graph.hpp"

namespace kg {

/// What a relation does to an entity's vector x.
enum class Operator : std::uint8_t {
  identity,
  /// x + r
  translation,
  /// x times r, element by element.
  diagonal,
  /// The same on complex numbers, whose real parts come first.
  complex,
  /// x times a matrix.
  linear,
};

enum class Similarity : std::uint8_t { cosine, dot, euclidean };
enum class Loss : std::uint8_t { bce, bpr, infonce };

/// An end of an edge. It indexes `BySide`.
enum Side : std::uint8_t { source, destination };

template <class T>
using BySide = std::array<T, 2>;

inline Side other(Side side) { return side == source ? destination : source; }
inline Index end_of(Edge edge, Side side) {
  return side == source ? edge.source : edge.destination;
}

/// An edge's score is the similarity of its two ends, after each has been through its operator.
struct Config {
  Index width = 128;
  BySide<Operator> operators{Operator::complex, Operator::identity};
  Similarity similarity = Similarity::dot;
  /// Learn each edge backwards too, under a relation of its own, and find sources through that.
  bool has_inverses = true;

  /// The parameters of one relation.
  [[nodiscard]] Index relation_size(Side side) const {
    if (operators[side] == Operator::identity) return 0;
    return operators[side] == Operator::linear ? width * width : width;
  }
};

}  // namespace kg
