#pragma once

#include "whynan/formats/weights/listing.h"

namespace whynan::weights {

struct ZipEntry {
  std::string name;
  Blob blob;
};
using ZipEntries = std::vector<ZipEntry>;

// Where each member of the listing's file lies, in the order of the archive.
ZipEntries read_zip(Listing& file);

}  // namespace whynan::weights
