#pragma once

// Declared here because omp.h belongs to one compiler, and other tools cannot read it.
extern "C" void omp_set_num_threads(int threads);
