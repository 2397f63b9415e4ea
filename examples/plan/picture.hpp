#pragma once

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "plan/estimate.hpp"

// Draws which rank holds what: a row for each place of the pipeline, and then within one of those
// a column for each tensor place, and a row for each data rank.

namespace plan {

using Cells = std::vector<std::string>;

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
Cells line_across(Mesh const& mesh, std::string label, Cell cell) {
  Cells line{std::move(label)};
  for (int const place : drawn_places(mesh.tensor, 6))
    line.push_back(place == gap ? "..." : cell(place));
  return line;
}

/// What each tensor place has of every block, and of the vocabulary.
inline std::vector<Cells> lines_of_shares(Decoder const& decoder, Mesh const& mesh) {
  sl::Model<> const& model = decoder.placed();
  // A grain is what one place of an axis of that many ranks would hold.
  int const pieces = std::max(mesh.grains, mesh.tensor);
  sl::MeshShape const line{{{lm::expert_axis, 1}, {lm::tensor_axis, pieces}}};
  auto const runs_of = [&](char const* label, std::string const& name, int dim, std::size_t segment,
                           Index unit) {
    auto const range_at = [&](Index piece) {
      return model.local(model.find(name).value(), line, static_cast<int>(piece))
          .range(dim, segment);
    };
    return line_across(mesh, label, [&](int place) {
      Index const start = range_at(0).begin;
      sl::Range const own = sl::even_share(pieces, place, mesh.tensor);
      return span_of((range_at(own.begin).begin - start) / unit,
                     (range_at(own.end - 1).end - start) / unit - 1);
    });
  };
  lm::llama::Config const& config = decoder.config;
  std::string const block = sl::detail::concat(lm::llama::Tensors::block_prefix, config.layers - 1);
  std::vector<Cells> lines{
      runs_of("query heads", block + ".self_attn.o_proj.weight", 1, 0, config.head_width)};
  lines.push_back(decoder.deepseek
                      ? line_across(mesh, "latents", [](int /*place*/) { return "all"; })
                      : runs_of("key-value heads", block + ".self_attn.qkv_proj.weight", 0, 1,
                                config.head_width));
  lines.push_back(config.experts > 0
                      ? runs_of("an expert's units", block + ".mlp.experts.down_proj", 2, 0, 1)
                      : runs_of("MLP units", block + ".mlp.down_proj.weight", 1, 0, 1));
  lines.push_back(runs_of("vocabulary", "model.embed_tokens.weight", 0, 0, 1));
  lines.push_back(line_across(mesh, "norms", [](int /*place*/) { return "all"; }));
  return lines;
}

inline std::string hosts_of(Mesh const& mesh, int first_rank, int ranks) {
  int const devices = mesh.cluster.devices;
  return "host " + span_of(first_rank / devices, (first_rank + ranks - 1) / devices);
}

inline std::string label_of_data_rank(Estimate const& plan, int experts, int data_rank) {
  using sl::detail::concat;
  int const degree = plan.mesh.expert;
  if (degree > 1) {
    sl::Range const own = sl::even_share(experts, data_rank % degree, degree);
    return concat("data ", data_rank / degree, ", expert ", data_rank % degree, ": experts ",
                  span_of(own.begin, own.end - 1));
  }
  if (plan.shard_ranks == 1) return concat("data ", data_rank, ": all");
  return concat("data ", data_rank, ": slice ", data_rank % plan.shard_ranks, " of ",
                plan.shard_ranks);
}

inline Cells line_of_ranks(Estimate const& plan, int experts, int data_rank) {
  Mesh const& mesh = plan.mesh;
  if (data_rank == gap) return line_across(mesh, "...", [](int /*place*/) { return "..."; });
  int const first = data_rank * mesh.tensor;
  Cells line = line_across(mesh, label_of_data_rank(plan, experts, data_rank),
                           [&](int place) { return "rank " + std::to_string(first + place); });
  line.push_back(hosts_of(mesh, first, mesh.tensor));
  return line;
}

inline Cells line_of_place(Place const& place, lm::Stages const& stages, Mesh const& mesh) {
  std::vector<std::string> parts;
  for (int stage = place.index; stage < stages.count(); stage += mesh.pipeline) {
    sl::Range const layers = stages.layers_of(stage);
    if (stage == 0) parts.emplace_back("embedding");
    if (!layers.empty()) parts.push_back(span_of(layers.begin, layers.end - 1));
    if (stage == stages.last()) parts.emplace_back("head");
  }
  int const ranks = mesh.ranks_of_place();
  int const first = place.index * ranks;
  return {"pipeline " + std::to_string(place.index), sl::detail::join(parts),
          std::to_string(place.live_micro_batches()), span_of(first, first + ranks - 1),
          hosts_of(mesh, first, ranks)};
}

/// Prints lines with their columns aligned, and a rule after the first `heading` of them.
inline void print_grid(std::vector<Cells> const& lines, std::size_t heading) {
  std::vector<std::size_t> widths(lines.back().size());
  for (Cells const& line : lines) {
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

inline void print_places(Request const& request, Decoder const& decoder, Mesh const& mesh) {
  Workload const work = workload_of(request, mesh);
  std::vector<Cells> lines{{"", "layers", "live micro-batches", "ranks"}};
  for (int const place : drawn_places(mesh.pipeline, 8)) {
    lines.push_back(place == gap
                        ? Cells(4, "...")
                        : line_of_place(work.places[place], decoder.stages_on(mesh), mesh));
  }
  print_grid(lines, 1);
}

inline void print_picture(Request const& request, Estimate const& plan) {
  Mesh const& mesh = plan.mesh;
  std::optional<Decoder> const& decoder = request.shapes.decoder;
  std::printf("\nWhich rank holds what on %s, under %s.", mesh.name().c_str(),
              plan.choice.strategy.c_str());
  if (decoder && mesh.pipeline > 1) {
    std::puts("\n");
    print_places(request, *decoder, mesh);
    std::printf("\nEvery place of the pipeline is like the first, below.");
  }
  std::puts(mesh.expert > 1
                ? " Rows that have the same experts shard them, and all rows the rest.\n"
                : " Each has its row's slice of its column's tensors.\n");
  std::vector<Cells> lines{
      line_across(mesh, "", [](int place) { return "tensor " + std::to_string(place); })};
  if (decoder) {
    for (Cells const& line : lines_of_shares(*decoder, mesh)) lines.push_back(line);
  } else {
    lines.push_back({"tensors", "all"});
  }
  std::size_t const heading = lines.size();
  for (int const data_rank : drawn_places(mesh.data_ranks(), 8))
    lines.push_back(line_of_ranks(plan, decoder ? decoder->config.experts : 0, data_rank));
  print_grid(lines, heading);
}

}  // namespace plan
