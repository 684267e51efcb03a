#pragma once

#include <sodium.h>

#include "wire/secrets.h"

namespace pushmesh::store {

/// BLAKE2b-256 of bytes that come in pieces, as `b2sum -l 256` gives it.
class Checksum {
 public:
  Checksum() { crypto_generichash_init(&state_, nullptr, 0, sizeof(Digest)); }

  Checksum& add(Bytes bytes) {
    crypto_generichash_update(&state_, reinterpret_cast<const unsigned char*>(bytes.data()),
                              bytes.size());
    return *this;
  }

  Digest finish() {
    Digest digest;
    crypto_generichash_final(&state_, digest.data(), digest.size());
    return digest;
  }

 private:
  crypto_generichash_state state_;
};

}  // namespace pushmesh::store
