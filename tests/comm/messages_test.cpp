#include <shardlib/comm/start_up/meeting.hpp>

#include <sys/socket.h>

#include <array>
#include <string>

#include "support/checks.hpp"

TEST_CASE("a reply at start-up is a welcome, rank 0's error, or refused") {
  using namespace sl::detail;
  std::string const id{"\0 \xff", 3};
  Welcome const welcome = parse_welcome(to_string(Welcome{false, 7, id}), 8);
  CHECK((!welcome.is_one_host && welcome.local_rank == 7 && welcome.secret == id));
  test::check_throws<sl::TimeoutError>(
      [] { parse_welcome(refusal_of({sl::ErrorKind::timeout, "too late\a"}), 8); },
      {"too late\\x07"});
  for (char const* const reply :
       {"near 8 x", "far -1 x", "far 1x x", "far x", "near 1 \x1b", "failed 99 x", "other 0", ""}) {
    test::check_throws<sl::SystemError>([&] { parse_welcome(reply, 8); }, {"malformed"});
  }
}

TEST_CASE("a store's value past the limit is refused by its length") {
  using namespace sl::detail;
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  Descriptor const store{ends[0]};
  std::string const replies = store_message(StoreClient::nonce, std::uint8_t{0}, ~std::uint64_t{0});
  REQUIRE(::send(store.get(), replies.data(), replies.size(), 0) == std::ssize(replies));
  StoreClient client{Descriptor{ends[1]}, "rank 0",
                     sl::detail::AwakeClock::now() + std::chrono::seconds{60}};
  test::check_throws<sl::SystemError>([&] { client.find("key"); }, {"rank 0", "limit of 4096"});
}

TEST_CASE("a launcher's variable is shown without the line end that it was given") {
  auto const lookup = [](std::string_view name) { return name == "WORLD_SIZE" ? "2\r" : nullptr; };
  test::check_throws<sl::UsageError>([&] { static_cast<void>(sl::detail::read_launcher(lookup)); },
                                     {"WORLD_SIZE is 2, but"});
}
