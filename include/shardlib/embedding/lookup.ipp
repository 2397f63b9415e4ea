#pragma once

#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/lookup_steps.hpp>

namespace shardlib {

template <class Place>
Lookup<Place>::Lookup(ShardedTables<Place>& tables)
    : steps_{std::make_unique<detail::LookupSteps<Place>>(tables)} {}

template <class Place>
Lookup<Place>::~Lookup() = default;

template <class Place>
Embeddings<float const> Lookup<Place>::forward(KeyedJagged const& input, StreamRef<Place> stream) {
  send_ids(input);
  look_up();
  return return_rows(stream);
}

template <class Place>
void Lookup<Place>::send_ids(KeyedJagged const& input) {
  steps_->send_ids(input);
}

template <class Place>
void Lookup<Place>::look_up() {
  steps_->look_up();
}

template <class Place>
Embeddings<float const> Lookup<Place>::return_rows(StreamRef<Place> stream) {
  return steps_->return_rows(stream);
}

template <class Place>
Embeddings<float> Lookup<Place>::gradients(StreamRef<Place> stream) {
  return steps_->gradients(stream);
}

template <class Place>
void Lookup<Place>::backward(StreamRef<Place> stream) {
  steps_->backward(stream);
}

template <class Place>
std::size_t Lookup<Place>::bytes() const {
  return steps_->bytes();
}

}  // namespace shardlib
