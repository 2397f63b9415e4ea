#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/optim/host_rates.hpp>

#include <algorithm>
#include <array>
#include <charconv>

namespace shardlib::detail {

SHARDLIB_BODY HostRates::HostRates(std::span<GroupRates const> groups) {
  for (GroupRates const& group : groups) {
    require_in_range("lr", group.lr);
    require_in_range("weight_decay", group.weight_decay);
    first_.push_back(group.lr);
  }
  scheduled_ = set_ = first_;
}

SHARDLIB_BODY void HostRates::set(Rate rate) {
  assign(first_, rate);
  set_ = scheduled_;
  is_set_ = is_newly_set_ = true;
}

SHARDLIB_BODY void HostRates::schedule(Rate rate) { assign(set_, rate); }

SHARDLIB_BODY void HostRates::assign(std::span<double const> from, Rate rate) {
  spare_.clear();
  for (double const base : from)
    require_in_range("the scheduled rate", spare_.emplace_back(rate(base)));
  has_changed_ |= spare_ != scheduled_;
  scheduled_ = spare_;
}

SHARDLIB_BODY std::uint64_t HostRates::hash() const {
  std::uint64_t hash = 0;
  for (double const rate : scheduled_)
    hash = mix(hash, bit_cast<std::uint32_t>(static_cast<float>(rate)));
  return hash;
}

SHARDLIB_BODY std::span<double const> HostRates::take_changes() {
  is_newly_set_ = false;
  return std::span{scheduled_}.first(std::exchange(has_changed_, false) ? scheduled_.size() : 0);
}

SHARDLIB_BODY HeldValue HostRates::state(std::string name) {
  auto const text = [this] {
    std::vector<std::string> numbers;
    for (std::size_t g = 0; is_set_ && g < first_.size(); ++g) {
      for (double const rate : {first_[g], set_[g]}) {
        std::array<char, 32> digits{};
        numbers.emplace_back(digits.data(), std::to_chars(digits.data(), &digits.back(), rate).ptr);
      }
    }
    return join(numbers, " ");
  };
  auto const read = [this](std::string const& saved) -> std::function<void()> {
    // A change that was made just before the load is meant for the run that follows it.
    if (saved.empty() && is_newly_set_) return [] {};
    return [this, rates = saved.empty() ? first_ : parse(saved), is_set = !saved.empty()] {
      scheduled_ = set_ = rates;
      is_set_ = is_set;
      is_newly_set_ = false;
      has_changed_ = true;
    };
  };
  return {std::move(name), text, read};
}

SHARDLIB_BODY std::vector<double> HostRates::parse(std::string const& text) const {
  std::vector<double> saved;
  char const* const end = text.data() + text.size();
  bool is_sound = true;
  for (char const* next = text.data(); is_sound && next < end; ++next) {
    auto const [stop, error] = std::from_chars(next, end, saved.emplace_back());
    is_sound = error == std::errc{} && is_finite(saved.back()) && saved.back() >= 0;
    next = stop;
  }
  if (!is_sound || saved.size() % 2 != 0)
    throw FileError("is not pairs of rates. Leave it out with `drop`.");
  if (saved.size() != 2 * first_.size()) {
    throw FileError("holds a change of the rates of ", saved.size() / 2 - 1,
                    " parameter groups, but the optimizer has ", first_.size() - 1,
                    ". Give it those groups, or leave the value out with `drop`.");
  }
  std::vector<double> were;
  for (std::size_t i = 0; i < saved.size(); i += 2) were.push_back(saved[i]);
  // Groups that are listed in another order are known by their rates.
  bool const is_reordered = were != first_ && std::ranges::is_permutation(were, first_);
  std::vector<double> rates;
  for (double const first : first_) {
    std::size_t const group =
        is_reordered ? static_cast<std::size_t>(std::ranges::find(were, first) - were.begin())
                     : rates.size();
    double const was = saved[2 * group];
    double const became = saved[2 * group + 1];
    rates.push_back(first == was || (was == 0 && became != 0) ? became
                    : was == 0                                ? first
                                                              : first * (became / was));
  }
  return rates;
}

}  // namespace shardlib::detail
