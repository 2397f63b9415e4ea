#include <algorithm>
#include <cmath>
#include <fstream>
#include <utility>

#include "kg/data/triples_file.hpp"
#include "kg/model/losses.hpp"
#include "kg/model/ranking.hpp"
#include "kg/model/scorer.hpp"
#include "support/checks.hpp"

namespace {

using Floats = std::vector<float>;
using kg::Operator;

constexpr std::array all_losses{kg::Loss::bce, kg::Loss::bpr, kg::Loss::infonce};

float loss_of(kg::Loss loss, Floats scores, float temperature = 1) {
  return kg::take_loss(loss, scores, temperature, 1);
}

TEST_CASE("the three losses have their known values") {
  CHECK(loss_of(kg::Loss::bce, {1, 0}) == doctest::Approx(0.503204));
  CHECK(loss_of(kg::Loss::bpr, {1, 0}) == doctest::Approx(0.313262));
  CHECK(loss_of(kg::Loss::infonce, {1, 0}) == doctest::Approx(0.313262));
  CHECK(loss_of(kg::Loss::bce, Floats(301, 0)) == doctest::Approx(std::log(2)));
  CHECK(loss_of(kg::Loss::bpr, {1}) == 0);
  CHECK(loss_of(kg::Loss::infonce, {-500, 500}) == doctest::Approx(1000));
  for (kg::Loss const loss : all_losses)
    CHECK(loss_of(loss, {3, -1, 2}, 0.5) == doctest::Approx(loss_of(loss, {6, -2, 4})));
}

TEST_CASE("each operator and similarity gives its known score") {
  auto const score = [](Operator op, kg::Similarity similarity, Floats const& weights) {
    kg::Config const config{2, {op, Operator::identity}, similarity};
    Floats const head{1, 2};
    Floats const tail{3, 4};
    kg::Encoded source{config};
    kg::Encoded destination{config};
    source.encode(kg::source, weights.data(), head.data(), {1});
    destination.encode(kg::destination, nullptr, tail.data(), {1});
    float from_product = 0;
    source.score_all({0, 1}, destination, &from_product, 1);
    CHECK(from_product == doctest::Approx(source.score(0, destination, 0)));
    return from_product;
  };
  using enum kg::Similarity;
  CHECK(score(Operator::identity, dot, {}) == 11);
  CHECK(score(Operator::identity, euclidean, {}) == -8);
  CHECK(score(Operator::identity, cosine, {}) == doctest::Approx(11 / std::sqrt(125)));
  CHECK(score(Operator::translation, dot, {0, 0, 5, 6}) == 6 * 3 + 8 * 4);
  CHECK(score(Operator::diagonal, dot, {0, 0, 5, 6}) == 5 * 3 + 12 * 4);
  CHECK(score(Operator::complex, dot, {0, 0, 5, 6}) == -7 * 3 + 16 * 4);
  CHECK(score(Operator::linear, dot, {0, 0, 0, 0, 5, 6, 7, 8}) == 19 * 3 + 22 * 4);
}

void check_gradient(kg::Config const& config, kg::Objective const& objective) {
  std::vector<kg::Edge> const edges{{0, 0, 1}, {2, 1, 3}, {4, 0, 0}, {1, 0, 2}, {3, 2, 4}};
  kg::Scorer scorer{config, objective, 5};
  sl::Index const rows = std::ssize(scorer.draw(edges, {1, "step"}, 0)) * config.width;
  sl::Index const second = rows + 3 * config.relation_size(kg::source);
  Floats values(second + 3 * config.relation_size(kg::destination));
  for (sl::Index i = 0; float& value : values) value = sl::RandomKey{2, "values"}.normal(i++);
  auto const loss = [&](Floats& out) {
    return scorer.loss({values.data(), {values.data() + rows, values.data() + second}},
                       {out.data(), {out.data() + rows, out.data() + second}});
  };
  Floats gradient(values.size());
  Floats ignored(values.size());
  loss(gradient);
  for (std::size_t i = 0; i < values.size(); ++i) {
    constexpr float nudge = 1.F / 256;
    float const value = std::exchange(values[i], values[i] + nudge);
    float const above = loss(ignored);
    values[i] = value - nudge;
    float const slope = (above - loss(ignored)) / (2 * nudge);
    values[i] = value;
    REQUIRE(gradient[i] == doctest::Approx(slope).epsilon(2e-3));
  }
}

TEST_CASE("gradients are the slopes of the loss") {
  for (int op = 0; op < 5; ++op) {
    for (int similarity = 0; similarity < 3; ++similarity) {
      for (kg::Loss const loss : all_losses) {
        INFO("operator ", op, ", similarity ", similarity, ", loss ", static_cast<int>(loss));
        check_gradient({4,
                        {static_cast<Operator>(op), static_cast<Operator>((op + 2) % 5)},
                        static_cast<kg::Similarity>(similarity)},
                       {loss, kg::Corruption::both, 3, 3, 4, 0.1F});
      }
    }
  }
}

TEST_CASE("in-batch negatives are other edges of the same relation, and a shortfall is left out") {
  // With equal scores, InfoNCE is the logarithm of their number.
  kg::Scorer scorer{{1, {}}, {kg::Loss::infonce, kg::Corruption::destination, 2, 0, 1, 0}, 9};
  std::vector<kg::Edge> edges(7);
  edges[1].relation = edges[4].relation = 1;
  edges[2].relation = 2;
  Floats const zeros(scorer.draw(edges, {}, 0).size());
  Floats gradient = zeros;
  CHECK(scorer.loss({zeros.data(), {}}, {gradient.data(), {}}) ==
        doctest::Approx((4 * std::log(3) + 2 * std::log(2)) / 7));
}

TEST_CASE("negatives replace the chosen end, with no edge twice, and each end has its operator") {
  kg::Config const config{1, {Operator::translation, Operator::diagonal}};
  Floats const relation{0.5F};
  Floats const rows{0, 1, 2, 1, 3, -2};  // three sources, and their destinations
  for (auto const corruption : {kg::Corruption::destination, kg::Corruption::source}) {
    auto const score = [&](int own, int rival) {
      auto const [s, d] =
          corruption == kg::Corruption::source ? std::pair{rival, own} : std::pair{own, rival};
      return (rows[s] + 0.5F) * (rows[3 + d] * 0.5F);
    };
    float expected = 0;
    for (int i = 0; i < 3; ++i)
      expected +=
          loss_of(kg::Loss::infonce, {score(i, i), score(i, (i + 1) % 3), score(i, (i + 2) % 3)}) /
          3;
    kg::Scorer scorer{config, {kg::Loss::infonce, corruption, 2, 0, 1, 0}, 9};
    Floats gradient(8);
    for (sl::Index micro_batch = 0; micro_batch < 10; ++micro_batch) {
      scorer.draw(std::vector<kg::Edge>(3), {}, micro_batch);
      CHECK(scorer.loss({rows.data(), {relation.data(), relation.data()}},
                        {gradient.data(), {&gradient[6], &gradient[7]}}) ==
            doctest::Approx(expected));
    }
  }
}

TEST_CASE(
    "a step's 1024 random negatives are uniform over all entities, and its edges share them") {
  kg::Scorer scorer{{}, {}, 4};
  auto const negatives = [&](std::uint64_t step, sl::Index micro_batch) {
    auto const ids = scorer.draw(std::vector<kg::Edge>(3), {step, "step"}, micro_batch);
    return std::vector(ids.begin() + 6, ids.end());
  };
  std::vector const drawn = negatives(0, 0);
  CHECK(drawn.size() == 1024);
  for (sl::Index const id : {0, 1, 2, 3}) CHECK(std::abs(std::ranges::count(drawn, id) - 256) < 50);
  CHECK(negatives(0, 1) == drawn);
  CHECK(negatives(1, 0) != drawn);
}

TEST_CASE("a fair coin picks the end to replace, and negatives reach past 32 bits") {
  constexpr sl::Index count = 2000;
  kg::Scorer scorer{{1, {}}, {kg::Loss::bpr, kg::Corruption::both, 0, 1, 1, 0}, sl::Index{1} << 50};
  CHECK(scorer.draw(std::vector<kg::Edge>(count), {}, 0).back() > sl::Index{1} << 32);
  // Sources are 0, so only a replaced source lets the negative score: 1000 against the edge's 0.
  Floats rows(2 * count + 1, 1000);
  std::fill_n(rows.begin(), count, 0);
  rows.back() = 1;
  Floats gradient(rows.size());
  CHECK(scorer.loss({rows.data(), {}}, {gradient.data(), {}}) ==
        doctest::Approx(500).epsilon(0.07));
}

TEST_CASE("ranks are filtered, ties share their mean, and a NaN comes last") {
  kg::Graph const graph{{"a", "b", "c", "d", "e"}, {"r"}, 5, 1, {{0, 0, 1}}, {}, {{0, 0, 2}}};
  auto const metrics = [&](Floats const& table) {
    Floats rows;
    auto const fetch = [&](std::span<sl::Index const> ids) {
      rows.clear();
      for (sl::Index const id : ids) rows.push_back(table[id]);
      return rows.data();
    };
    kg::Config const config{1, {}, kg::Similarity::dot, false};
    return kg::Metrics::of(kg::rank_edges({config, {}, fetch}, graph, graph.test, 0, 1));
  };
  // The tail c is behind e and level with d, since b is known. The head a is behind all four.
  kg::Metrics const found = metrics({1, 9, 2, 2, 3});
  CHECK(found.mrr == doctest::Approx((1 / 2.5 + 1.0 / 5) / 2));
  CHECK(found.hits == std::array{0.0, 0.5, 1.0});
  CHECK(found.positive_score == 2);
  CHECK(found.negative_score == doctest::Approx((1 + 2 + 3 + 2 * (9 + 2 + 2 + 3)) / 7.0));
  CHECK(metrics(Floats(5, NAN)).mrr == doctest::Approx((1.0 / 4 + 1.0 / 5) / 2));
}

std::vector<kg::Triple> read(std::string const& text,
                             std::vector<std::string> const& columns = {}) {
  test::ScratchFolder const folder;
  std::ofstream{folder.path() / "train.txt", std::ios::binary} << text;
  auto const given = columns.empty() ? std::nullopt : std::optional{kg::Columns::parse(columns)};
  return kg::read_triples(folder.path() / "train.txt", given).all;
}

TEST_CASE("files as people save them read like clean ones") {
  std::vector<kg::Triple> const clean{{"x", "likes", "y"}, {"y", "is", "z"}};
  for (char const* const text :
       {"x\tlikes\ty\ny\tis\tz\n", "\xEF\xBB\xBFx\tlikes\ty\r\n\r\n \t\r\ny\tis\tz",
        "x\tlikes\ty\t\ry\tis\tz\r", "x,likes,y\ny,is,z\n,,\n", "x, likes, y\ny, is, z\n",
        "# Exported: today\nx\tlikes\ty\ny\tis\tz", " x   likes y \ny\tis z\n",
        "\"x\",\"likes\",y\ny,is,\"z\"\n", "Head\tRelation\tTail\nx\tlikes\ty\ny\tis\tz\n",
        "subject,object,predicate\nx,y,likes\ny,z,is\n"}) {
    INFO(std::string{text});
    CHECK(read(text) == clean);
  }
  CHECK(read("New York\tin, of\t\"U\" S\n")[0] == kg::Triple{"New York", "in, of", "\"U\" S"});
  CHECK(read("\"a,\"\"b\",r,New York\n")[0] == kg::Triple{"a,\"b", "r", "New York"});
}

TEST_CASE("--columns picks columns by their places, or by a header's words") {
  std::vector<kg::Triple> const clean{{"x", "likes", "y"}, {"y", "is", "z"}};
  std::vector<std::string> const by_place{"head", "tail", "relation", "weight"};
  std::vector<std::string> const by_word{"tail=to", "head=from", "relation=verb"};
  CHECK(read("x,y,likes,0.9\ny,z,is,\n", by_place) == clean);
  CHECK(read("h t r w\nx y likes 1\ny z is 2\n", by_place) == clean);
  CHECK(read(",Verb,From,To\n0,likes,x,y\n1,is,y,z\n", by_word) == clean);
  test::check_throws<sl::FileError>([&] { read("x,y,likes\n", by_place); }, {"3 fields", "not 4"});
  test::check_throws<sl::FileError>([&] { read("h,r,t,w\n", by_place); }, {"another order"});
  test::check_throws<sl::FileError>([&] { read("x,likes,y\n", by_word); }, {"'from', 'verb'"});
  for (auto const& words :
       std::vector<std::vector<std::string>>{{"head", "tail"},
                                             {"head", "relation", "tail", "tail"},
                                             {"head=a", "relation", "tail"},
                                             {"head=a", "relation=b", "tail=A"}})
    test::check_throws<sl::UsageError>([&] { kg::Columns::parse(words); }, {"once each"});
}

TEST_CASE("columns in another order are noticed, and graphs of any honest shape are not") {
  // Edge i joins the names number i mod the count of each column.
  auto const read_graph = [](kg::Triple const& prefixes, std::array<int, 3> counts, int edges) {
    test::ScratchFolder const folder;
    for (char const* const name : {"train.txt", "valid.txt", "test.txt"}) {
      std::ofstream file{folder.path() / name};
      for (int i = 0; i < edges; ++i) {
        for (std::size_t column = 0; column < 3; ++column)
          file << prefixes[column] << i % counts[column] << (column == 2 ? '\n' : '\t');
      }
    }
    return std::ssize(kg::read_graph(folder.path()).relations);
  };
  auto const suggests = [&](kg::Triple const& prefixes, std::array<int, 3> counts,
                            char const* order) {
    test::check_throws<sl::FileError>([&] { read_graph(prefixes, counts, 999); },
                                      {"another order", order});
  };
  suggests({"", "", ""}, {301, 299, 11}, "--columns head,tail,relation");
  suggests({"user", "film", "stars"}, {301, 101, 5}, "--columns head,tail,relation");
  suggests({"e", "e", "r"}, {14, 13, 55}, "--columns head,tail,relation");
  suggests({"r", "e", "e"}, {3, 40, 41}, "--columns relation,head,tail");

  CHECK(read_graph({"e", "r", "e"}, {14, 55, 13}, 999) == 55);
  CHECK(read_graph({"", "", ""}, {301, 237, 299}, 999) == 237);
  CHECK(read_graph({"", "", "9"}, {301, 12, 2}, 999) == 12);
  CHECK(read_graph({"person", "is", "answer"}, {301, 50, 2}, 999) == 50);
  CHECK(read_graph({"hub", "has", "value"}, {1, 200, 201}, 999) == 200);
  for (int edges = 1; edges < 10; ++edges)
    CHECK(read_graph({"e", "e", "x"}, {9, 9, 9}, edges) == edges);
}

TEST_CASE("a file that cannot be read names the line and the cause") {
  auto const refuses = [](std::string const& text, char const* line, char const* cause) {
    test::check_throws<sl::FileError>([&] { read(text); }, {line, "train.txt", cause});
  };
  refuses("a\tr\tb\n\nc\tr\n", "line 3", "2 fields parted by tabs");
  refuses("a,r,b\nc,r,d,e\n", "line 2", "4 fields parted by commas");
  refuses("a\tr\tb\nc\t\td\n", "line 2", "empty relation");
  refuses("a\tr\tb\nc\t\x1b[2J\n", "line 2", "'c\\x09\\x1b[2J'");
  refuses("New York,in,United States\n", "line 1", "ambiguous");
  refuses("a\tr\tb\nc\tr\td\nTotal: 2 rows\n", "line 3", "1 field, and not 3");
  refuses("cat,eats,fish,0.9\n", "4 fields parted by commas",
          "--columns head,relation,tail,weight");
  refuses("cat,eats,big red fish,0.9\n", "line 1", "4 fields parted by commas");
  refuses(",head,relation,tail\n0,a,r,b\n", "line 1", "--columns head=head,relation=relation,");
  refuses("\"a\"\tr\t5\" disk\n", "line 1", "stray quote");
  refuses("h r t\na r b\n", "line 1", "looks like a header");
  refuses(std::string{"\xFF\xFE"
                      "a\0",
                      4},
          "line 1", "UTF-8");
  refuses(std::string(1 << 20, 'a'), "line 1", "bytes long");
}

}  // namespace
