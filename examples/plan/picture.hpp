#pragma once

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "plan/estimate.hpp"

// Draws which rank holds what: a column for each tensor place, and a row for each data place.

namespace plan {

using Line = std::vector<std::string>;

/// The places of an axis that are drawn. A gap stands for those that are not.
inline constexpr int gap = -1;

inline std::vector<int> drawn_places(int count, int most) {
  std::vector<int> places;
  for (int place = 0; place < (count <= most ? count : most - 2); ++place) places.push_back(place);
  if (count > most) places.insert(places.end(), {gap, count - 1});
  return places;
}

inline std::string span_of(Index first, Index last) {
  if (last < first) return "none";
  return last == first ? std::to_string(first) : sl::detail::concat(first, '-', last);
}

/// A label, and then `cell(place)` under each tensor place.
template <class Cell>
Line line_across(Mesh const& mesh, std::string label, Cell cell) {
  Line line{std::move(label)};
  for (int const place : drawn_places(mesh.tensor, 6))
    line.push_back(place == gap ? "..." : cell(place));
  return line;
}

/// What each tensor place has of every block, and of the vocabulary.
inline std::vector<Line> lines_of_shares(Llama const& llama, Mesh const& mesh) {
  lm::llama::Tensors const& tensors = llama.plain;
  auto const rows_of = [&](char const* label, sl::TensorId tensor, std::size_t segment,
                           Index unit) {
    auto const range_at = [&](int place) {
      return tensors.model.local(tensor, mesh.shape(), place).range(0, segment);
    };
    return line_across(mesh, label, [&](int place) {
      Index const start = range_at(0).begin;
      sl::Range const own = range_at(place);
      return span_of((own.begin - start) / unit, (own.end - start) / unit - 1);
    });
  };
  lm::llama::Block const& block = tensors.blocks.front();
  return {rows_of("query heads", block.attention_in.weight, 0, llama.config.head_width),
          rows_of("key-value heads", block.attention_in.weight, 1, llama.config.head_width),
          rows_of("MLP units", block.perceptron_in.weight, 0, 1),
          rows_of("vocabulary", tensors.token_embedding, 0, 1),
          line_across(mesh, "norms", [](int /*place*/) { return "all"; })};
}

inline Line line_of_ranks(Estimate const& plan, int data_place) {
  Mesh const& mesh = plan.mesh;
  if (data_place == gap) return line_across(mesh, "...", [](int /*place*/) { return "..."; });
  int const first = data_place * mesh.tensor;
  std::string const slice =
      plan.shard_ranks == 1
          ? "all"
          : sl::detail::concat("slice ", data_place % plan.shard_ranks, " of ", plan.shard_ranks);
  Line line = line_across(mesh, sl::detail::concat("data ", data_place, ": ", slice),
                          [&](int place) { return "rank " + std::to_string(first + place); });
  int const devices = mesh.cluster.devices;
  line.push_back("host " + span_of(first / devices, (first + mesh.tensor - 1) / devices));
  return line;
}

/// Prints lines with their columns aligned, and a rule after the first `heading` of them.
inline void print_grid(std::vector<Line> const& lines, std::size_t heading) {
  std::vector<std::size_t> widths(lines.back().size());
  for (Line const& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  for (std::size_t row = 0; row < lines.size(); ++row) {
    std::string text;
    std::string rule;
    for (std::size_t i = 0; i + 1 < widths.size(); ++i) {
      text += ' ' + lines[row][i] + std::string(widths[i] - lines[row][i].size(), ' ') + " |";
      rule += std::string(widths[i] + 2, '-') + '+';
    }
    if (lines[row].size() == widths.size()) text += ' ' + lines[row].back();
    if (row == heading) std::puts(rule.c_str());
    std::puts(text.c_str());
  }
}

inline void print_picture(Shapes const& shapes, Estimate const& plan) {
  Mesh const& mesh = plan.mesh;
  std::printf(
      "\nWhich rank holds what on %s, under %s. Each has its row's slice of its column's "
      "tensors.\n\n",
      mesh.name().c_str(), plan.choice.strategy.c_str());
  std::vector<Line> lines{
      line_across(mesh, "", [](int place) { return "tensor " + std::to_string(place); })};
  if (shapes.llama) {
    for (Line const& line : lines_of_shares(*shapes.llama, mesh)) lines.push_back(line);
  } else {
    lines.push_back({"tensors", "all"});
  }
  std::size_t const heading = lines.size();
  for (int const place : drawn_places(mesh.data(), 8)) lines.push_back(line_of_ranks(plan, place));
  print_grid(lines, heading);
}

}  // namespace plan
