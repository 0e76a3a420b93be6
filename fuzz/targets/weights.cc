// Weight files: each part is a file, or a piece of one that has checksums.

#include <isa-l/crc.h>

#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>

#include "fuzz/commands.h"
#include "fuzz/targets.h"
#include "whynan/base/crc32c.h"

namespace whynan::fuzz {
namespace {

template <class... Number>
std::string little_endian(Number... number) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&number), sizeof number), ...);
  return bytes;
}

std::string zip_of(const Input& members) {
  std::string data;
  std::string directory;
  for (const Part& member : members) {
    const auto size = static_cast<uint32_t>(member.bytes.size());
    const uint32_t crc = crc32_gzip_refl(0, reinterpret_cast<const uint8_t*>(member.bytes.data()), size);
    const std::string header =
        little_endian(uint16_t{20}, uint64_t{0}, crc, size, size, static_cast<uint32_t>(member.name.size()));
    directory.append("PK\x01\x02").append(little_endian(uint16_t{20})).append(header).append(10, '\0');
    directory.append(little_endian(static_cast<uint32_t>(data.size()))).append(member.name);
    data.append("PK\x03\x04").append(header).append(member.name).append(member.bytes);
  }
  const auto count = static_cast<uint16_t>(members.size());
  return data + directory + "PK\x05\x06" +
         little_endian(uint32_t{0}, count, count, static_cast<uint32_t>(directory.size()),
                       static_cast<uint32_t>(data.size()), uint16_t{0});
}

std::string varints(std::initializer_list<uint64_t> numbers) {
  std::string bytes;
  for (const uint64_t number : numbers) protozero::add_varint_to_buffer(&bytes, number);
  return bytes;
}

std::string table_row(const std::string& key, const std::string& value) {
  return varints({0, key.size(), value.size()}) + key + value;
}

// Returns the block's handle.
std::string append_table_block(std::string& table, std::string rows) {
  rows += little_endian(uint32_t{0}, uint32_t{1});
  std::string handle = varints({table.size(), rows.size()});
  rows += '\0';  // not compressed
  table += rows + little_endian(mask_crc32c(extend_crc32c(0, rows)));
  return handle;
}

// A checkpoint's index, which is a table in LevelDB's format.
std::string table_of(const std::string& rows) {
  std::string table;
  const std::string handle = append_table_block(table, rows);
  std::string footer = varints({0, 0}) + append_table_block(table, table_row("", handle));
  footer.resize(40);
  return table + footer + "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
}

}  // namespace

void fuzz_weight_files(const Input& input) { use_weights(write_files(input)); }

void fuzz_zip_members(const Input& input) { fuzz_weight_files({{"a.pt", zip_of(input)}}); }

// A part named "=KEY" is a row of the index, and one named "rows" is any number of them as they are stored.
void fuzz_tf_checkpoint(const Input& input) {
  Input files;
  std::string rows;
  for (const Part& part : input) {
    if (part.name.starts_with('=')) {
      rows += table_row(part.name.substr(1), part.bytes);
    } else if (part.name == "rows") {
      rows += part.bytes;
    } else {
      files.push_back(part);
    }
  }
  if (!rows.empty()) files.push_back({"a.index", table_of(rows)});
  fuzz_weight_files(files);
}

}  // namespace whynan::fuzz
