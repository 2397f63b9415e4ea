// The GPU trainer, unchanged, for the host compiler and the test double.
#include "gpt/cuda/main.cu"
