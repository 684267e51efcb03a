#include "node/address.h"

#include <vector>

#include "base/text.h"
#include "wire/secrets.h"

namespace pushmesh {
namespace {

constexpr std::string_view address_prefix = "pushmesh:";
constexpr std::size_t longest_address = std::size_t{64} << 10;

using Checksum = std::uint32_t;

Checksum checksum_of(Bytes bytes) {
  const Digest digest = sign({}, bytes);
  return Reader(std::as_bytes(std::span(digest))).fixed<Checksum>();
}

[[noreturn]] void fail_damaged() {
  fail(Code::invalid_argument, "the endpoint's address is damaged or cut short");
}

}  // namespace

std::string to_string(const EndpointAddress& address) {
  std::vector<std::byte> bytes(longest_address / 2);
  Writer out(bytes);
  out.varint(protocol_version);
  out.fixed(address.id);
  out.sized(as_bytes(address.token));
  address.profile.write(out);
  for (const auto& [transport, place] : address.listeners) {
    out.sized(as_bytes(transport));
    out.sized(as_bytes(place));
  }
  out.fixed(checksum_of(Bytes(bytes).first(out.size())));
  return std::string(address_prefix) + to_base64(Bytes(bytes).first(out.size()));
}

EndpointAddress parse_address(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  text = trim(text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
  if (!text.starts_with(address_prefix) || text.size() > longest_address) {
    fail(Code::invalid_argument,
         "that is not an endpoint's address, which begins with \"{}\" and has at most {} bytes",
         address_prefix, longest_address);
  }
  const auto bytes = from_base64(text.substr(address_prefix.size()));
  if (!bytes || bytes->size() <= sizeof(Checksum)) {
    fail_damaged();
  }
  const Bytes body = Bytes(*bytes).first(bytes->size() - sizeof(Checksum));
  if (Reader(Bytes(*bytes).subspan(body.size())).fixed<Checksum>() != checksum_of(body)) {
    fail_damaged();
  }
  EndpointAddress address;
  std::uint64_t version = 0;
  if (!attempt([&] {
         Reader in(body);
         if (version = in.varint(); version == protocol_version) {
           address = {in.fixed<std::uint64_t>(), std::string(in.text()), rma::Profile::read(in)};
           while (in.left() != 0) {
             const std::string transport(in.text());
             address.listeners[transport] = in.text();
           }
         }
       }).ok()) {
    fail_damaged();
  }
  if (version != protocol_version) {
    fail(Code::mismatch,
         "that endpoint speaks protocol version {} and this one version {}; run one release "
         "everywhere",
         version, protocol_version);
  }
  return address;
}

}  // namespace pushmesh
