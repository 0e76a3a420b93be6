#pragma once

#include <string>
#include <vector>

// Any argument may be a secret, so a trace keeps only words that are known to name a program or a script.
namespace whynan {

// The program's name, and the first word that is a script or a model on disk. Every other word becomes empty.
std::vector<std::string> without_arguments(const std::vector<std::string>& command);

// As in "python train.py (+4 words)". It is also safe for a stored command that is whole.
std::string command_text(const std::vector<std::string>& stored);

}  // namespace whynan
