#pragma once

#include "whynan/lineage/ledger.h"

namespace whynan {

SiteHints hints_from(const Stack& stack);

}  // namespace whynan
