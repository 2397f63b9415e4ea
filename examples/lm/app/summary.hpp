#pragma once

#include <span>

#include "lm/app/program.hpp"

// What rank 0 prints before and after training.

namespace lm {

std::string describe_data_order(Job const& job);
std::string describe_data(Job const& job);
/// What ranks must agree on, and the library cannot check.
std::string describe_flags(Job const& job);

void print_job(Job const& job, int ranks);
void print_memory(Job const& job, std::span<Footprint const> ranks);

void print_ending(sl::Training const& training, Index skipped, Index steps);
void print_held_out_loss(Job const& job, Index samples, double loss);
void print_sample(Job const& job, std::span<Token const> tokens);

}  // namespace lm
