#pragma once

#include <shardlib/comm/start_up/store_protocol.hpp>
#include <shardlib/core/config.hpp>

namespace shardlib::detail {

SHARDLIB_BODY StoreTable::Outcome StoreTable::serve(std::string_view& input, bool& is_validated,
                                                    std::string& output) {
  Cursor cursor{input};
  auto const opcode = cursor.take<StoreOpcode>();
  if (cursor.outcome != Outcome::answered) return cursor.outcome;
  if (is_validated == (opcode == StoreOpcode::validate)) return Outcome::refused;
  std::optional<std::string> const reply = answer(opcode, cursor);
  if (cursor.outcome != Outcome::answered) return cursor.outcome;
  if (!reply) return Outcome::refused;
  is_validated = true;
  input = cursor.rest;
  output += *reply;
  return Outcome::answered;
}

SHARDLIB_BODY std::string_view StoreTable::Cursor::take_bytes(std::size_t count) {
  if (outcome == Outcome::answered && count > rest.size()) outcome = Outcome::incomplete;
  if (outcome != Outcome::answered) return {};
  std::string_view const taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

SHARDLIB_BODY std::string StoreTable::Cursor::take_string() {
  auto const length = take<std::uint64_t>();
  if (length > max_store_string) outcome = Outcome::refused;
  return std::string{take_bytes(length)};
}

SHARDLIB_BODY std::optional<std::string> StoreTable::answer(StoreOpcode opcode, Cursor& cursor) {
  if (opcode == StoreOpcode::validate || opcode == StoreOpcode::ping) {
    auto const word = cursor.take<std::uint32_t>();
    if (opcode == StoreOpcode::ping) return store_message(word);
    return word == store_magic ? std::optional<std::string>{""} : std::nullopt;
  }
  if (opcode == StoreOpcode::check) {
    if (cursor.take<std::uint64_t>() != 1) return std::nullopt;
    return store_message(static_cast<std::uint8_t>(values_.contains(cursor.take_string()) ? 0 : 1));
  }
  if (opcode == StoreOpcode::get) {
    auto const found = values_.find(cursor.take_string());
    return found == values_.end() ? std::nullopt : std::optional{store_message(found->second)};
  }
  if (opcode != StoreOpcode::set && opcode != StoreOpcode::add) return std::nullopt;
  std::string const key = cursor.take_string();
  std::string const value = opcode == StoreOpcode::set ? cursor.take_string() : "";
  auto const amount = opcode == StoreOpcode::add ? cursor.take<std::uint64_t>() : 0;
  if (cursor.outcome != Outcome::answered || values_.size() + counters_.size() >= max_keys_) {
    return std::nullopt;
  }
  if (opcode == StoreOpcode::add) return store_message(counters_[key] += amount);
  values_[key] = value;
  return "";
}

}  // namespace shardlib::detail
