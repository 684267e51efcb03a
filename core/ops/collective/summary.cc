#include "ops/collective/summary.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace pushmesh::collective {
namespace {

constexpr std::uint64_t most_elements = max_tensor_bytes * 8;

int read_member(Reader& in, int members) {
  return static_cast<int>(in.varint(static_cast<std::uint64_t>(members) - 1));
}

/// -1 is written as 0.
int read_optional_member(Reader& in, int members) { return read_member(in, members + 1) - 1; }

void write_caller(Writer& out, const Summary::Caller& caller) {
  out.varint(static_cast<std::uint64_t>(caller.member) + 1);
  out.varint(caller.rows);
}

Summary::Caller read_caller(Reader& in, int members) {
  return {read_optional_member(in, members), in.varint(most_elements)};
}

bool same_bytes(Bytes a, Bytes b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

void note_odd(Summary& merged, const Summary::Caller& caller, Bytes digest) {
  if (caller.member >= 0 && (merged.odd.member < 0 || caller.member < merged.odd.member)) {
    merged.odd = caller;
    merged.fields[Summary::odd_digest] = digest;
  }
}

/// Copies the pieces whose route passes `wanted`, and those for everyone.
template <typename Wanted>
void copy_pieces(Bytes pieces, const Butterfly& butterfly, int members, const Wanted& wanted,
                 Writer& out) {
  for (Reader in(pieces); in.left() != 0;) {
    const Piece piece = Piece::read(in, members);
    if (piece.to == Piece::everyone || wanted(butterfly.route(piece.to))) {
      piece.write(out);
    }
  }
}

}  // namespace

std::size_t Summary::bound() const {
  std::size_t size = (8 + field_count) * max_varint_size;
  for (const Bytes field : fields) {
    size += field.size();
  }
  return size;
}

void Summary::write(Writer& out) const {
  unsigned filled = 0;
  for (unsigned field = 0; field < field_count; ++field) {
    filled |= fields[field].empty() ? 0 : 1U << field;
  }
  out.fixed(static_cast<std::uint8_t>(filled));
  out.fixed(marks);
  write_caller(out, first);
  if (odd.member >= 0) {
    write_caller(out, odd);
  }
  out.signed_varint(priority);
  out.varint(static_cast<std::uint64_t>(busiest));
  out.varint(stamp);
  for (; filled != 0; filled &= filled - 1) {
    out.sized(fields[std::countr_zero(filled)]);
  }
}

void Summary::read(Reader& in, int members) {
  unsigned filled = in.fixed<std::uint8_t>();
  marks = in.fixed<std::uint8_t>();
  first = read_caller(in, members);
  odd = (filled & 1U << odd_digest) != 0 ? read_caller(in, members) : Caller{};
  priority = static_cast<std::int32_t>(in.signed_varint());
  busiest = read_member(in, members);
  stamp = in.varint();
  for (Bytes& field : fields) {
    field = (filled & 1) != 0 ? in.sized() : Bytes();
    filled >>= 1;
  }
}

void Summary::keep(std::vector<std::byte>& storage) {
  storage.resize(std::max(storage.size(), bound()));
  std::byte* next = storage.data();
  for (Bytes& field : fields) {
    if (!field.empty()) {
      copy_bytes(next, field.data(), field.size());
      field = {next, field.size()};
      next += field.size();
    }
  }
}

void Entry::write(Writer& out) const {
  out.varint(static_cast<std::uint64_t>(member));
  out.varint(ticket);
  out.varint(input);
  out.varint(output ? *output + 1 : 0);
}

Entry Entry::read(Reader& in, int members) {
  Entry entry{read_member(in, members), read_ticket(in), in.varint(most_elements)};
  if (const std::uint64_t output = in.varint(most_elements + 1); output != 0) {
    entry.output = output - 1;
  }
  return entry;
}

void Piece::write(Writer& out) const {
  out.varint(static_cast<std::uint64_t>(from));
  out.varint(static_cast<std::uint64_t>(to) + 1);
  out.varint(rows);
  out.sized(data);
}

Piece Piece::read(Reader& in, int members) {
  return {read_member(in, members), read_optional_member(in, members), in.varint(most_elements),
          in.sized()};
}

void Merger::merge(Parts parts, const Butterfly& butterfly, const Butterfly::Step& step,
                   int members, Summary& merged, std::vector<std::byte>& storage) {
  merged.clear();
  std::size_t listed = 0;
  for (const Summary* part : parts) {
    for (unsigned field = Summary::joined; field < Summary::field_count; ++field) {
      listed += part->fields[field].size();
    }
    if (part->first.member < 0) {
      continue;
    }
    if (merged.first.member < 0 || part->first.member < merged.first.member) {
      merged.first = part->first;
      merged.fields[Summary::digest] = part->fields[Summary::digest];
    }
    merged.priority = std::max(merged.priority, part->priority);
    merged.marks |= part->marks & (Summary::planned | Summary::on_device);
    if (std::pair(part->stamp, part->busiest) >= std::pair(merged.stamp, merged.busiest)) {
      merged.stamp = part->stamp;
      merged.busiest = part->busiest;
    }
  }
  for (const Summary* part : parts) {
    if (part->first.member == merged.first.member ||
        same_bytes(part->fields[Summary::digest], merged.fields[Summary::digest])) {
      note_odd(merged, part->odd, part->fields[Summary::odd_digest]);
    } else {
      note_odd(merged, part->first, part->fields[Summary::digest]);
    }
  }
  if (merged.odd.member < 0 && (listed != 0 || !butterfly.one_step())) {
    merge_lists(parts, butterfly, step, members, merged, storage);
  }
}

void Merger::merge_lists(Parts parts, const Butterfly& butterfly, const Butterfly::Step& step,
                         int members, Summary& merged, std::vector<std::byte>& storage) {
  // First in the storage comes the sum, if there is one.
  std::size_t sum_size = 0;
  if (merged.first.member >= 0 && !butterfly.one_step() && !merged.has(Summary::planned)) {
    call_.read_digest(merged.fields[Summary::digest], merged.first.rows);
    if (reduces(call_.kind)) {
      find_terms(parts, call_, 0);
      sum_size = call_.components() * call_.sum_dtype().bits / 8;
      merged.marks |= Summary::partial;
    }
  }
  std::size_t bound = sum_size;
  for (const Summary* part : parts) {
    const Bytes payload = part->fields[Summary::payload];
    bound += part->bound() - payload.size();
    if (!payload.empty() && !butterfly.one_step() && !merged.has(Summary::planned)) {
      merged.fields[Summary::payload] = payload;
    }
  }
  storage.resize(std::max(storage.size(), bound));
  if (sum_size != 0) {
    combine({call_.reduce_options.operation(), terms_, storage.data(), call_.sum_dtype(),
             call_.components()});
    merged.fields[Summary::payload] = Bytes(storage).first(sum_size);
  }

  const std::span<std::byte> room = std::span(storage).subspan(sum_size);
  Writer out(room);
  for (const Summary::Field field :
       {Summary::joined, Summary::entries, Summary::pieces, Summary::totals, Summary::servers}) {
    const std::size_t begin = out.size();
    if (field == Summary::pieces) {
      const auto stays = [&](int edge) { return edge < 0 || edge >= step.last_out; };
      for (const Summary* part : parts) {
        copy_pieces(part->fields[field], butterfly, members, stays, out);
      }
    } else {
      write_list(field, parts, members, out);
    }
    merged.fields[field] = room.subspan(begin, out.size() - begin);
  }
}

/// Totals are added, a server counts for the least that any caller gives it, and the rest follow
/// each other.
void Merger::write_list(Summary::Field field, Parts parts, int members, Writer& out) {
  numbers_.clear();
  for (const Summary* part : parts) {
    Reader in(part->fields[field]);
    if (field == Summary::totals && in.left() != 0) {
      numbers_.resize(static_cast<std::size_t>(members));
      for (std::uint64_t& total : numbers_) {
        total = std::min(most_elements, total + in.varint(most_elements));
      }
    } else if (field == Summary::servers && in.left() != 0) {
      numbers_.resize(in.left(), INT8_MAX);
      for (std::uint64_t& weight : numbers_) {
        weight = std::min(weight, in.varint(INT8_MAX));
      }
    } else {
      out.raw(in.raw(in.left()));
    }
  }
  for (const std::uint64_t number : numbers_) {
    out.varint(number);
  }
}

Summary Merger::for_edge(const Summary& summary, const Butterfly& butterfly, int edge,
                         int members) {
  Summary share = summary;
  const Bytes all = summary.fields[Summary::pieces];
  share.fields[Summary::pieces] = fill_storage(pieces_, all.size(), [&](Writer& out) {
    copy_pieces(all, butterfly, members, [&](int route) { return route == edge; }, out);
  });
  return share;
}

/// From the `first` component on.
void Merger::find_terms(Parts parts, const Description& call, std::uint64_t first) {
  terms_.clear();
  const std::uint64_t count = call.components();
  for (const Summary* part : parts) {
    if (part->first.member < 0) {
      continue;
    }
    const bool partial = part->has(Summary::partial);
    const Dtype dtype = partial ? call.sum_dtype() : component_of(call.dtype);
    const Bytes payload = part->fields[Summary::payload];
    if (payload.size() != count * dtype.bits / 8) {
      fail_malformed("the terms of a sum differ in size");
    }
    terms_.push_back({payload.data() + first * dtype.bits / 8, dtype,
                      partial ? 1 : call.reduce_options.prescale});
  }
}

void Merger::finish_sum(Parts parts, const Description& call, int members, std::uint64_t first,
                        std::uint64_t count, std::byte* output) {
  const Dtype dtype = component_of(call.dtype);
  const std::uint64_t each = dtype.bits == call.dtype.bits ? 1 : 2;
  find_terms(parts, call, first * each);
  const ReduceOptions& options = call.reduce_options;
  combine({options.operation(), terms_, output, dtype, count * each, options.postscale,
           options.mean() ? static_cast<std::uint32_t>(members) : 1});
}

}  // namespace pushmesh::collective
