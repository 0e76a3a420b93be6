#include "whynan/cli/run.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "whynan/analysis/precision/precision.h"
#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/paths.h"
#include "whynan/blame/verdict.h"
#include "whynan/cli/child.h"
#include "whynan/trace/command_line.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/roster.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/writer.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

// A file in our memory that every process of the run can open.
fs::path create_shared_file(const char* name) {
  const int descriptor = memfd_create(name, MFD_CLOEXEC);
  const fs::path path = fmt::format("/proc/{}/fd/{}", getpid(), descriptor);
  return access(path.c_str(), W_OK) == 0 ? path : fs::path();
}

void keep_spill(const fs::path& spill, Trace& trace) {
  if (spill.empty()) return;
  const MappedFile spilled(spill);
  if (!spilled.bytes().empty() &&
      append_to_file(trace.folder / kSpillName, spilled.bytes(), trace_file_mode(trace.folder))) {
    trace.damage.push_back({"the stored trace lacks part of this report", 1});
  }
}

// Every Python process imports sitecustomize from its path as it starts; ours reads the rest. One that does
// not get the path has whynan.pth, if whynan is installed there.
void prepare_environment(const RunOptions& options, const fs::path& folder, const fs::path& spill) {
  std::string python_path = from_launcher("WHYNAN_PACKAGE") + "/_boot";
  if (const char* own = std::getenv("PYTHONPATH"); own != nullptr && *own != '\0')
    python_path += fmt::format(":{}", own);
  setenv("PYTHONPATH", python_path.c_str(), 1);
  setenv("WHYNAN_TRACE", fs::absolute(folder).c_str(), 1);
  setenv("WHYNAN_SPILL", spill.c_str(), 1);
  unsetenv("WHYNAN_RANK");
  // The first process to write there gets the debugger.
  options.debugs ? setenv("WHYNAN_PDB", create_shared_file("whynan-pdb").c_str(), 1) : unsetenv("WHYNAN_PDB");
  pass_to_children(options.choices);
  Libraries::instance().use_project_entries(settings_from(options.choices).libraries);
}

// An interpreter that cannot load our module leaves a line of text in place of a journal.
void add_notes(Trace& trace) {
  const fs::path notes = trace.folder / kNotesName;
  std::error_code error;
  if (!fs::exists(notes, error)) return;
  TraceWriter writer(trace.folder, unique_key("notes"));
  Progress progress{.finished = true};
  const MappedFile file(notes);
  for (std::string_view rest = file.bytes(); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    progress.gaps.push_back({std::string(line), 1, true});
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
  }
  writer.add(progress);
  writer.flush_journal();
  trace.journals[writer.process()].add(progress);
}

void note_descendants(const fs::path& folder, const Ending& ending) {
  // The signal may have gone to the whole job, whose workers have no handler for it.
  if (ending.handled_stop) note_all_stopped(folder);
  for (const Descendants::Leftover& process : ending.leftovers) {
    const std::string_view prefix = process.is_idle ? kIdleLeftoverPrefix : kLeftoverPrefix;
    note_presence(folder, fmt::format("{}{}", prefix, process.pid), process.pid);
  }
  for (const std::string& gap : ending.unwatched)
    (void)append_to_file(folder / kNotesName, gap + '\n', trace_file_mode(folder));
}

// The journal of a process that was stopped has no last record, so only its size can show a later cut.
void note_sizes(const Trace& trace) {
  for (const auto& [process, journal] : trace.journals) {
    if (journal.progress.finished || journal.is_running || journal.sinks.empty()) continue;
    std::error_code error;
    const size_t bytes = fs::file_size(trace.folder / (process + ".journal"), error);
    if (!error) add_to_roster(trace.folder, process, bytes);
  }
}

// The files that a command may mean: each word, and the value in --flag=VALUE. A folder among them says
// too little about the files in it.
std::vector<std::string> files_named_in(const std::vector<std::string>& command) {
  std::vector<std::string> files = command;
  for (const std::string& word : command) {
    if (const size_t sign = word.find('='); sign != std::string::npos) files.push_back(word.substr(sign + 1));
  }
  std::error_code error;
  std::erase_if(files, [&](const std::string& file) { return fs::is_directory(file, error); });
  return files;
}

}  // namespace

bool is_model_file(const std::string& path) { return path.ends_with(".onnx") || path.ends_with(".ort"); }

int run(RunOptions options) {
  options.choices.merge(choices_of_project("."));
  const bool is_model = options.is_script && is_model_file(options.command[0]);
  if (!is_model && !options.inputs.empty())
    throw Error("--input is for a model, as in: whynan run model.onnx");
  options.command.insert(options.command.end(), options.inputs.begin(), options.inputs.end());
  const Delivery delivery(options.output, files_named_in(options.command));
  if (!options.out.empty() && is_same_file(options.output.json, options.out))
    throw Error("--json and --out need a path each");
  if (options.is_script) {
    std::error_code error;
    if (!fs::exists(options.command[0], error)) {
      const char* kind = is_model ? "model" : "script (to run a program, put -- before it)";
      throw Error(fmt::format("{}: no such {}", options.command[0], kind));
    }
  }
  if (options.is_script || options.is_module)
    options.command.insert(options.command.begin(), from_launcher("WHYNAN_PYTHON"));
  const std::vector<std::string> stored_command = without_arguments(options.command);
  // By its path, since -m would put the working folder's modules before the real ones.
  if (is_model)
    options.command.insert(options.command.begin() + 1,
                           from_launcher("WHYNAN_PACKAGE") + "/_boot/run_model.py");
  const fs::path folder = create_run_folder(options.out, options.joins);
  const fs::path spill = create_shared_file("whynan-spill");  // for when the disk fails them
  prepare_environment(options, folder, spill);

  TraceWriter writer(folder, options.joins ? unique_key("run") : "run", spill);
  writer.add(Run{stored_command});
  writer.flush_journal();
  const Ending ending = run_child(options.command);
  note_descendants(folder, ending);
  writer.add(Run{stored_command, ending.status, ending.signal});
  writer.flush_journal();

  if (is_model && ending.status == kUsageStatus) return kUsageStatus;  // it has said what is wrong

  Trace trace = read_abridged({folder}, spill);
  keep_spill(spill, trace);
  note_sizes(trace);
  add_notes(trace);
  Report report = analyse(trace);
  if (const DType as = settings_from(options.choices).as; as != DType::kUnknown) {
    Trace whole = read_trace(folder);
    add_precision_advice(whole, as, report);
  }
  const int status = delivery.deliver(report, stderr);
  return report.verdict != Verdict::kFault && ending.status != 0 ? end_like(ending) : status;
}

}  // namespace whynan::cli
