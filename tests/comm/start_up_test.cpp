#include <shardlib/comm/start_up/meeting.hpp>

#include <netinet/in.h>
#include <poll.h>

#include <future>
#include <map>
#include <random>
#include <string>

#include "support/checks.hpp"

namespace {

using Environment = std::map<std::string, std::string>;

sl::Launcher launcher_in(Environment const& variables) {
  auto const lookup = [&](char const* name) -> char const* {
    auto const found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  };
  return sl::detail::read_launcher(lookup);
}

/// A listening socket on loopback, and its port.
std::pair<sl::detail::Descriptor, int> loopback_listener() {
  std::string why;
  int error = 0;
  auto socket = sl::detail::listen_on(sl::detail::resolve("127.0.0.1", 0, why).at(0), error);
  sl::detail::Endpoint own;
  ::getsockname(socket.get(), own.get(), &own.length);
  int const port = ntohs(reinterpret_cast<sockaddr_in const&>(own.storage).sin_port);
  return {std::move(socket), port};
}

}  // namespace

TEST_CASE("the innermost launcher gives every value") {
  CHECK(launcher_in({}).size == 1);
  sl::Launcher const nested = launcher_in({{"RANK", "3"},
                                           {"WORLD_SIZE", " 4\r"},
                                           {"MASTER_ADDR", "a"},
                                           {"MASTER_PORT", "9"},
                                           {"SLURM_PROCID", "0"},
                                           {"SLURM_NTASKS", "1"},
                                           {"SLURM_STEP_ID", "0"},
                                           {"SLURM_LOCALID", "0"}});
  CHECK((nested.rank == 3 && nested.size == 4 && nested.port == 9 && !nested.local_rank));

  sl::Launcher const mpi = launcher_in({{"OMPI_COMM_WORLD_RANK", "3"},
                                        {"OMPI_COMM_WORLD_SIZE", "4"},
                                        {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                                        {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                                        {"WORLD_SIZE", "4"}});
  CHECK((mpi.kind == sl::LauncherKind::mpirun && mpi.local_rank == 1 && mpi.local_size == 2));

  // Under Slurm, Hydra starts one proxy a node with srun, whose variables its ranks inherit.
  sl::Launcher const hydra = launcher_in({{"PMI_RANK", "3"},
                                          {"PMI_SIZE", "4"},
                                          {"MPI_LOCALRANKID", "1"},
                                          {"MPI_LOCALNRANKS", "2"},
                                          {"SLURM_PROCID", "1"},
                                          {"SLURM_STEP_NUM_TASKS", "2"}});
  CHECK((hydra.kind == sl::LauncherKind::mpirun && hydra.rank == 3 && hydra.size == 4 &&
         hydra.local_rank == 1));

  Environment slurm{{"SLURM_PROCID", "3"},
                    {"SLURM_STEP_NUM_TASKS", "4"},
                    {"SLURM_LOCALID", "1"},
                    {"SLURM_NODEID", "1"},
                    {"SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
                    {"SLURM_STEP_NODELIST", "r[2,5]n[07-09],x"},
                    {"SLURM_JOB_ID", "77"},
                    {"SLURM_STEP_ID", "0"}};
  sl::Launcher const step = launcher_in(slurm);
  CHECK((step.rank == 3 && step.local_size == 2 && step.address == "r2n07"));
  slurm["SLURM_STEP_ID"] = "1";
  CHECK(launcher_in(slurm).port != step.port);
  slurm["MASTER_PORT"] = "1234";
  CHECK(launcher_in(slurm).port == 1234);
  CHECK(launcher_in({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}).size == 1);  // a batch script
  CHECK(sl::detail::slurm_tasks_on("2(x3),1,4", 4) == 4);
  CHECK(!sl::detail::slurm_tasks_on("2(x3", 0));
}

TEST_CASE("mpirun's ranks on one host have a place to meet, and keep MPI if they copy their rank") {
  Environment mpi{{"OMPI_COMM_WORLD_RANK", "1"},
                  {"OMPI_COMM_WORLD_SIZE", "2"},
                  {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                  {"PMIX_NAMESPACE", "77"}};
  sl::Launcher const local = launcher_in(mpi);
  CHECK((local.address == "127.0.0.1" && local.port != 0));
  mpi["PMIX_NAMESPACE"] = "78";
  CHECK(launcher_in(mpi).port != local.port);
  mpi["OMPI_COMM_WORLD_LOCAL_SIZE"] = "1";
  CHECK(launcher_in(mpi).address.empty());

  mpi.insert({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "1"}});
  CHECK(launcher_in(mpi).offers_mpi);
  mpi["WORLD_SIZE"] = "4";
  CHECK(!launcher_in(mpi).offers_mpi);
}

TEST_CASE("another launcher's ranks are read or refused, and a shell under Slurm is alone") {
  sl::Launcher const pmi = launcher_in({{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}});
  CHECK((pmi.rank == 1 && pmi.size == 4 && pmi.offers_mpi));
  for (char const* const name : {"PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK"}) {
    test::check_throws<sl::UsageError>([&] { launcher_in({{name, "1"}}); }, {name, "Set RANK"});
  }
  Environment terminal{{"SLURM_PROCID", "0"},   {"SLURM_STEP_NUM_TASKS", "8"},
                       {"SLURM_STEP_ID", "0"},  {"SLURM_STEP_NODELIST", "a"},
                       {"SLURM_PTY_PORT", "9"}, {"SLURM_TASK_PID", "4194305"}};
  CHECK(launcher_in(terminal).size == 1);
  terminal["SLURM_TASK_PID"] = std::to_string(::getpid());
  CHECK(launcher_in(terminal).size == 8);
}

TEST_CASE("contradictory launcher variables are named") {
  auto const refused = [](Environment const& variables, std::string_view phrase) {
    test::check_throws<sl::UsageError>([&] { launcher_in(variables); }, {phrase});
  };
  refused({{"RANK", "0"}}, "WORLD_SIZE is not set");
  refused({{"WORLD_SIZE", "2"}}, "RANK is not set");
  refused({{"RANK", "4"}, {"WORLD_SIZE", "4"}}, "RANK is '4', and WORLD_SIZE is '4'");
  refused({{"RANK", "one"}, {"WORLD_SIZE", "4"}}, "RANK is 'one'");
  refused({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "a"}}, "MASTER_PORT is not set");
  refused({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_PORT", "70000"}}, "MASTER_PORT is '70000'");
  refused({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_WORLD_SIZE", "3"}},
          "LOCAL_WORLD_SIZE is '3'");
  refused({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}, {"LOCAL_RANK", "2"}},
          "LOCAL_RANK is '2'");
  refused({{"RANK", "0"},
           {"WORLD_SIZE", "1"},
           {"OMPI_COMM_WORLD_RANK", "1"},
           {"OMPI_COMM_WORLD_SIZE", "2"}},
          "mpirun started 2");
}

TEST_CASE("the store answers alike however a request is cut, and survives noise") {
  using namespace sl::detail;
  std::string const key = "key";
  std::string const requests = store_message(
      StoreOpcode::validate, store_magic, StoreOpcode::set, key, std::string{"v"}, StoreOpcode::add,
      key + "2", std::int64_t{5}, StoreOpcode::check, std::uint64_t{1}, key, StoreOpcode::get, key);
  std::mt19937 random{5};
  auto const serve = [&](std::string const& bytes) {
    StoreTable table{10};
    bool is_validated = false;
    std::string held;
    std::string output;
    for (std::size_t at = 0, step = 0; at < bytes.size(); at += step) {
      step = 1 + random() % 9;
      std::string_view rest = held += bytes.substr(at, step);
      auto outcome = StoreTable::Outcome::answered;
      while (outcome == StoreTable::Outcome::answered)
        outcome = table.serve(rest, is_validated, output);
      if (outcome == StoreTable::Outcome::refused) return std::string{"refused"};
      held = std::string{rest};
    }
    return output;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    CHECK(serve(requests) == store_message(std::int64_t{5}, std::uint8_t{0}, std::string{"v"}));
    std::string noisy = requests;
    noisy[random() % noisy.size()] = static_cast<char>(random());
    CHECK(serve(noisy).size() < 100);
  }
  CHECK(serve("GET / HTTP/1.1\r\n") == "refused");
  CHECK(serve(store_message(StoreOpcode::validate, store_magic, StoreOpcode::get,
                            ~std::uint64_t{0})) == "refused");
}

TEST_CASE("what an earlier attempt left in the store is never used") {
  auto [listener, port] = loopback_listener();
  sl::detail::StoreServer const store{std::move(listener), 9};
  auto const attend = [served = port](int rank, std::string const& secret) {
    sl::Launcher const launcher{
        .rank = rank, .size = 3, .address = "127.0.0.1", .port = served, .has_store = true};
    return sl::detail::Meeting{launcher, std::chrono::seconds{60}}.attend(
        [&](bool) { return secret; });
  };
  for (std::string const secret : {"first", "second", "third"}) {
    auto one = std::async(std::launch::async, attend, 1, "");
    auto two = std::async(std::launch::async, attend, 2, "");
    CHECK(one.wait_for(std::chrono::milliseconds{50}) == std::future_status::timeout);
    attend(0, secret);
    CHECK(one.get().secret == secret);
    CHECK(two.get().local_rank == 2);
  }
}

TEST_CASE("a store that resets a connection is tried again, until the deadline") {
  using namespace sl::detail;
  auto [listener, port] = loopback_listener();
  auto const in = [](int milliseconds) {
    return sl::detail::AwakeClock::now() + std::chrono::milliseconds{milliseconds};
  };
  auto const count = [&, served = port](int patience) {
    return StoreClient{"127.0.0.1", served, "torchrun", in(patience)}.add("key", 3);
  };
  auto const hang_up = [&, &socket = listener] {
    if (!await(socket, POLLIN, in(0))) return false;
    return static_cast<bool>(Descriptor{::accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC)});
  };

  auto refused = std::async(std::launch::async, count, 200);
  while (refused.wait_for(std::chrono::seconds{0}) != std::future_status::ready) hang_up();
  test::check_throws<sl::Error>([&] { refused.get(); }, {"torchrun", "MASTER_PORT"});
  while (hang_up()) {
  }

  auto admitted = std::async(std::launch::async, count, 60'000);
  while (!hang_up()) {
  }
  StoreServer const store{std::move(listener), 1};
  CHECK(admitted.get() == 3);
}
