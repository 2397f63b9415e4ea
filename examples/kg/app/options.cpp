#include <limits>

#include "common/flags.hpp"
#include "common/paths.hpp"
#include "kg/app/options.hpp"

namespace kg {
namespace {

using Names = std::vector<std::string>;

/// A flag that picks a value of an enum, whose names are given in order.
template <class Enum>
struct Choice {
  Choice(Names all, Enum first) : names{std::move(all)}, text{names.at(static_cast<int>(first))} {}

  [[nodiscard]] Enum value() const {
    return static_cast<Enum>(std::ranges::find(names, text) - names.begin());
  }

  Names names;
  std::string text;
};

class Parser : examples::Flags {
 public:
  Parser()
      : Flags{"Learns embeddings of a knowledge graph, in a table that is sharded over ranks."} {
    declare_model();
    declare_training();
    declare_ranks();
    declare_memory();
    declare_outputs();
  }

  std::optional<Options> parse(int argc, char const* const* argv) {
    if (!read(argc, argv)) return std::nullopt;
    settle();
    check();
    describe();
    return options_;
  }

 private:
  template <class Enum>
  void pick(char const* name, Choice<Enum>& target, std::string const& help) {
    choice(name, target.text, target.names, help);
  }

  void declare_model() {
    begin_group("Data and model");
    path("--data", options_.data, "DIR", "A folder with train.txt, valid.txt and test.txt")
        ->required();
    list("--columns",
         "Each column in order, as in head,tail,relation,weight; or a header's words, as in "
         "head=drug,relation=effect,tail=gene",
         [this](Names const& words) { options_.columns = Columns::parse(words); });
    number<Index>("--width", options_.config.width, 1, 1 << 14, "Of an entity's vector");
    pick("--operator", source_, "What a relation does to the head");
    pick("--destination-operator", destination_, "And to the tail");
    pick("--similarity", similarity_, "How the two are compared");
    flag("--no-inverses", "Do not learn each relation backwards too");
    number("--init-scale", options_.init_scale, 0.0, 100.0, "The deviation of new entities");
    number<std::uint64_t>("--seed", options_.seed, 0, std::numeric_limits<std::uint64_t>::max(),
                          "Of the first weights, the order and the negatives");
  }

  void declare_training() {
    Objective& objective = options_.objective;
    begin_group("Training");
    pick("--loss", loss_, "Of an edge against its negatives");
    pick("--corrupt", corruption_, "The end that negatives replace");
    number<Index>("--negatives", objective.random_negatives, 0, 1 << 20,
                  "Random entities, which a step's edges share");
    number<Index>("--in-batch-negatives", objective.in_batch_negatives, 0, 1 << 20,
                  "From a micro-batch's other edges of the same relation");
    number("--temperature", objective.temperature, 1e-4F, 1e4F, "It divides all scores");
    number("--n3", objective.n3, 0.0F, 1e4F, "The weight of the penalty on cubed moduli");
    number<Index>("--epochs", options_.epochs, 0, 1'000'000, "In all, with those before a resume");
    number<Index>("--global-batch", options_.global_batch, 1, 1 << 24,
                  "Edges in a step, over all ranks");
    number<Index>("--micro-batch", options_.micro_batch, 1, 1 << 16, "Edges in one rank's pass");
    number("--lr", options_.lr, 0.0, 1e4, "Of the entities' row-wise Adagrad");
    number("--relation-lr", options_.relation_lr, 0.0, 1e4, "Of the relations' Adam");
    number("--clip", options_.clip, 0.0, 1e9, "The greatest norm of a step's gradient; 0 is any");
  }

  void declare_ranks() {
    begin_group("Ranks");
    number("--ranks", ranks_, 1, 1024,
           "How many to start; by default those of torchrun, mpirun or srun, or one")
        ->default_str("");
    number("--timeout", timeout_seconds_, 1, 1'000'000, "Seconds that a rank waits for another");
    sharding_.text.clear();
    pick("--sharding", sharding_, "Of the entities; by default the planner chooses");
    pick("--wire", wire_, "How rows and their gradients travel");
    path("--plan", options_.plan, "FILE", "Use this plan instead of those two");
    path("--save-plan", options_.saved_plan, "FILE", "Write the plan, as JSON");
  }

  void declare_memory() {
    begin_group("Memory");
    path("--table-folder", options_.table_folder, "DIR",
         "Keep the entities in files here, behind a cache; with --memory, only if they do not fit");
    number<Index>("--cache-rows", cache_rows_, 0, std::numeric_limits<std::int32_t>::max(),
                  "Entities that each block of the table caches; by default a tenth")
        ->default_str("");
    number<std::uint64_t>("--memory", mebibytes_, 1, 1 << 30,
                          "MiB that the planner may use on each rank; by default, what is free")
        ->default_str("");
  }

  void declare_outputs() {
    begin_group("Outputs");
    path("--checkpoint", options_.checkpoint_folder, "DIR", "Save the run here");
    number<Index>("--save-every", options_.save_every, 0, 1'000'000'000,
                  "Steps between saves; the last step is always saved");
    flag("--resume", "Go on from the newest checkpoint, if there is one");
    flag("--allow-new-data", "Resume although --seed has changed the order of the edges");
    number("--keep-last", options_.keep_last, 0, 1'000'000, "Checkpoints to keep; 0 for all");
    path("--export", options_.export_folder, "DIR", "Write the weights and their names here");
    export_rows_.text.clear();
    pick("--export-rows", export_rows_, "Quantise the exported entities, for serving");
    flag("--overwrite", "Let the export replace another model");
    path("--trace", options_.trace, "FILE", "Write a trace of the training that Perfetto opens");
    flag("--json", "End with the test set's metrics as a line of JSON");
  }

  void settle() {
    options_.config.operators = {source_.value(), destination_.value()};
    options_.config.similarity = similarity_.value();
    options_.config.has_inverses = !given("--no-inverses");
    options_.objective.loss = loss_.value();
    options_.objective.corruption = corruption_.value();
    if (given("--ranks")) options_.ranks = ranks_;
    if (given("--sharding")) options_.shardings = {sharding_.value()};
    if (given("--cache-rows")) options_.cache_rows = cache_rows_;
    if (given("--memory")) options_.memory_bytes = mebibytes_ << 20;
    options_.timeout = std::chrono::seconds{timeout_seconds_};
    options_.wire = wire_.value();
    options_.resumes = given("--resume");
    options_.allows_new_data = given("--allow-new-data");
    if (given("--export-rows")) options_.export_rows = export_rows_.value();
    options_.overwrites = given("--overwrite");
    options_.prints_json = given("--json");
  }

  void check() const {
    require_beside("--resume", "--checkpoint");
    require_beside("--save-every", "--checkpoint");
    require_beside("--keep-last", "--checkpoint");
    require_beside("--allow-new-data", "--resume");
    require_beside("--overwrite", "--export");
    require_beside("--cache-rows", "--table-folder");
    require_beside("--export-rows", "--export");
    check_paths();
    Config const& config = options_.config;
    Objective const& objective = options_.objective;
    if (config.width % 2 != 0 && std::ranges::count(config.operators, Operator::complex) > 0) {
      throw sl::UsageError("--width is ", config.width,
                           ", but the complex operator needs pairs. Use an even width.");
    }
    if (objective.random_negatives + objective.in_batch_negatives == 0)
      throw sl::UsageError("there are no negatives. Raise --negatives or --in-batch-negatives.");
    if (given("--plan") && (given("--sharding") || given("--wire") || given("--cache-rows"))) {
      throw sl::UsageError(
          "--plan already sets --sharding, --wire and --cache-rows. Leave those out.");
    }
  }

  void check_paths() const {
    examples::Paths paths;
    for (char const* const name : {"train.txt", "valid.txt", "test.txt"})
      paths.reads_data("--data", options_.data / name);
    paths.reads("--plan", options_.plan);
    paths.writes("--save-plan", options_.saved_plan);
    paths.writes("--trace", options_.trace);
    paths.exports_to("--export", options_.export_folder);
    paths.saves_to("--checkpoint", options_.checkpoint_folder, options_.keep_last > 0);
    paths.require_apart();
  }

  void describe() {
    std::ostringstream text;
    text << std::boolalpha << R"({"width": )" << options_.config.width << R"(, "operator": ")"
         << source_.text << R"(", "destination_operator": ")" << destination_.text
         << R"(", "similarity": ")" << similarity_.text << R"(", "inverses": )"
         << options_.config.has_inverses << '}';
    options_.model_json = text.str();
    options_.settings = settings({"--loss", "--corrupt", "--negatives", "--in-batch-negatives",
                                  "--temperature", "--n3", "--lr", "--relation-lr", "--clip",
                                  "--global-batch", "--micro-batch", "--wire"});
    text << '\n' << options_.settings << settings({"--init-scale", "--seed", "--epochs"});
    for (char const* const name : {"--checkpoint", "--resume", "--export", "--trace"})
      text << name << ' ' << given(name) << '\n';
    options_.description = text.str();
  }

  Options options_;
  Choice<Operator> source_{{"identity", "translation", "diagonal", "complex", "linear"},
                           options_.config.operators[source]};
  Choice<Operator> destination_{source_.names, options_.config.operators[destination]};
  Choice<Similarity> similarity_{{"cosine", "dot", "euclidean"}, options_.config.similarity};
  Choice<Loss> loss_{{"bce", "bpr", "infonce"}, options_.objective.loss};
  Choice<Corruption> corruption_{{"destination", "source", "both"}, options_.objective.corruption};
  Choice<sl::TableSharding> sharding_{
      {"data_parallel", "table_wise", "row_wise", "column_wise", "table_row_wise"}, {}};
  Choice<sl::Wire> wire_{{"fp32", "fp16", "bf16", "fp8", "fp8_rowwise", "int8", "mx4"},
                         options_.wire};
  Choice<sl::RowFormat> export_rows_{{"int8", "int4", "torchrec_int8", "torchrec_int4"}, {}};
  int ranks_ = 1;
  Index cache_rows_ = 0;
  std::uint64_t mebibytes_ = 1;
  int timeout_seconds_ = static_cast<int>(options_.timeout.count());
};

}  // namespace

std::optional<Options> parse_options(int argc, char const* const* argv) {
  return Parser{}.parse(argc, argv);
}

}  // namespace kg
