#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fuzz/target.hpp"
#include "kg/data/graph.hpp"
#include "lm/data/dataset.hpp"

// The examples' training data.

namespace fuzz {

/// The sanitizer cannot see a read past a mapped file's end, so tokens are compared with the input.
inline void read_samples(fs::path const& path, std::string_view input, lm::TokenFormat format,
                         int vocabulary) {
  constexpr sl::Index positions = 3;
  lm::Dataset const data{{path, format}, positions, vocabulary};
  std::size_t const width = data.file().token_bytes();
  std::size_t const header = input.size() - width * data.file().size();
  require(header == 0 || (header == 1024 && width > 1), "all but a header is tokens");
  require(data.training_samples() > 0, "there is something to train on");
  for (sl::Index sample = 0; sample < data.training_samples() + data.held_out_samples(); ++sample) {
    std::array<lm::Token, positions + 1> storage{};
    std::size_t at = header + width * sample * positions;
    for (lm::Token const token : data.read({&sample, 1}, 0, storage).tokens) {
      lm::Token expected = 0;
      input.copy(reinterpret_cast<char*>(&expected), width, std::exchange(at, at + width));
      require(at <= input.size() && token == expected, "a token is the file's");
      require(token < vocabulary, "a token is in the vocabulary");
    }
  }
}

inline void run_tokens(std::string_view input) {
  static Scratch const folder{"tokens"};
  fs::path const path = put(folder / "tokens", input);
  for (auto const format : {lm::TokenFormat::text, lm::TokenFormat::ids}) {
    for (int const vocabulary : {128, 50257, 128256}) {
      accepts<sl::FileError>(path.native(), [&] { read_samples(path, input, format, vocabulary); });
    }
  }
}

inline Seeds token_seeds() {
  std::string const ids = test::raw<std::uint16_t>({464, 2068, 7586, 21831, 13, 50256, 0, 1});
  std::vector<std::int32_t> header{20240520, 1, 8};  // llm.c's
  header.resize(256);
  std::vector<std::int32_t> wide_header{20240801, 7, 5};
  wide_header.resize(256);
  std::string const wide = test::raw<std::uint32_t>({128000, 791, 4062, 70000, 13});
  return {"Text of a few samples.\n", ids, test::raw(header) + ids, wide,
          test::raw(wide_header) + wide};
}

/// The input is the three files and the value of `--columns`, parted by form feeds. The last file
/// that is given serves for any others.
inline void run_graph(std::string_view input) {
  static Scratch const folder{"graph"};
  std::array const names{"train.txt", "valid.txt", "test.txt"};
  auto const parts = split(input, '\f', names.size() + 1);
  for (std::size_t i = 0; i < names.size(); ++i)
    put(folder / names[i], parts[std::min(i, parts.size() - 1)]);
  std::optional<kg::Columns> columns;
  if (parts.size() > names.size()) {
    auto const words = split(parts.back(), ',', 8);
    auto const parse = [&] {
      columns = kg::Columns::parse(std::vector<std::string>(words.begin(), words.end()));
    };
    if (!accepts<sl::UsageError>("--columns", parse)) return;
  }
  kg::Graph graph;
  auto const read = [&] { graph = kg::read_graph(folder.path(), columns); };
  if (!accepts<sl::FileError>(folder.path(), read)) return;
  require(!graph.train.empty() && !graph.test.empty(), "there are edges");
  require(kg::unseen_in(graph, graph.train).edges == 0, "training's names come first");
  for (auto const* const edges : {&graph.train, &graph.valid, &graph.test}) {
    for (auto const& [source, relation, destination] : *edges) {
      for (std::string const& name : {graph.entities.at(source), graph.relations.at(relation),
                                      graph.entities.at(destination)}) {
        require(!name.empty() && name.find_first_of("\r\n") == std::string::npos,
                "a name fills one line of entities.txt or relations.txt");
      }
    }
  }
}

inline Seeds graph_seeds() {
  return {
      "a\tlikes\tb c\nb c\tknows\ta\n\f\fa\tknows\td\n",
      "\xef\xbb\xbfhead,tail,relation\r\n\"a, \"\"b\"\"\",c,likes\r\n,,\r\n",
      "# a comment\nfrom  verb  to\na likes b\n\ffrom verb to\nb likes a\n\ffrom verb to\na is c"
      "\fhead=from,relation=verb,tail=to",
      "a,b,likes,0.9\n\f\fb,a,likes,1\n\fhead,tail,relation,weight"};
}

}  // namespace fuzz
