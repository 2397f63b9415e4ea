#pragma once

#include <span>

#include "gpt/app/program.hpp"

// What rank 0 prints before and after training.

namespace gpt {

void print_job(Job const& job);
void print_memory(std::span<Footprint const> ranks);
void print_skips(Index skipped, Index steps);
void print_held_out_loss(Job const& job, Index samples, double loss);
void print_sample(Job const& job, std::span<Token const> tokens);

}  // namespace gpt
