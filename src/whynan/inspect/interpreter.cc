#include "whynan/inspect/interpreter.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <sstream>

#include "whynan/base/error.h"
#include "whynan/inspect/commands.h"

namespace whynan::inspect {
namespace {

constexpr int kRecursiveDepth = 20;  // as in tfdbg

using Command = std::function<void(Recording&, const Request&, Page&)>;

// The commands and their options, which are spelled as in tfdbg where it has them.
class Grammar {
 public:
  Grammar() {
    add_tensor_commands();
    add_node_commands();
    add_source_commands();
    add("info", "", "Count the nodes, the tensors and those that are not finite", overview);
    add("check", "", "Check that the order of the tensors agrees with the graph",
        [](Recording& recording, const Request&, Page& page) { page.line(recording.check_order()); });
    add("help", "", "List the commands, or the options of one",
        [this](Recording&, const Request& request, Page& page) { help(request.subject, page); })
        .add_option("command", request_.subject);
    add("exit", "quit", "Leave", nullptr);
  }

  bool run(Recording& recording, const std::string& name, std::string words, Page& page) {
    const Verb& verb = verb_named(name);
    if (verb.name == "pt") take_slice(words);
    try {
      verb.options->parse(words);
    } catch (const CLI::CallForHelp&) {
      help(name, page);
      return true;
    } catch (const CLI::Error& error) {
      throw Error(fmt::format("{}: {}; see help {}", name, error.what(), name));
    }
    if (verb.command) verb.command(recording, request_, page);
    return verb.command != nullptr;
  }

 private:
  struct Verb {
    std::string name;
    std::string long_name;
    Command command;
    std::unique_ptr<CLI::App> options;
  };

  CLI::App& add(const char* name, const char* long_name, const char* job, Command command) {
    verbs_.push_back({name, long_name, std::move(command), std::make_unique<CLI::App>(job, name)});
    return *verbs_.back().options;
  }

  [[nodiscard]] const Verb& verb_named(const std::string& name) const {
    for (const Verb& verb : verbs_) {
      if (name == verb.name || name == verb.long_name) return verb;
    }
    throw Error(fmt::format("no command is named \"{}\"; help lists them", name));
  }

  // Before the words are split, since a slice may hold spaces and minus signs.
  void take_slice(std::string& words) {
    const size_t open = words.find('[');
    if (open == std::string::npos) return;
    const size_t close = words.find(']', open);
    if (close == std::string::npos) throw Error("bad slice: its ] is missing");
    request_.slice = words.substr(open + 1, close - open - 1);
    words.erase(open, close + 1 - open);
    if (words.find('[') != std::string::npos)
      throw Error("bad slice: give all indices in one pair of brackets");
  }

  void help(const std::string& name, Page& page) const {
    if (!name.empty()) {
      std::istringstream text(verb_named(name).options->help());
      for (std::string line; std::getline(text, line);) page.line(line);
      return;
    }
    for (const Verb& verb : verbs_)
      page.line(fmt::format("{:6} {:13} {}", verb.name, verb.long_name, verb.options->get_description()));
    page.line("help COMMAND gives its options. To begin: lt -f has_inf_or_nan");
  }

  static void add_count(CLI::App& options, const char* names, int64_t& count, const char* meaning) {
    options.add_option(names, count, meaning)->check(CLI::Range(0, INT32_MAX).description(""));
  }
  static void add_regex(CLI::App& options, const char* names, std::string& regex, const char* meaning) {
    options.add_option(names, regex, meaning)->type_name("REGEX");
  }

  void add_limit(CLI::App& options) {
    add_count(options, "--limit", request_.limit, "The most rows to show: 100, or 0 for all");
  }
  void add_step(CLI::App& options) {
    options.add_option("--step", request_.selection.step, "Only this step's tensors");
  }
  void add_names(CLI::App& options) {
    add_regex(options, "-n,--node_name_filter", request_.selection.name_pattern,
              "Only nodes whose names match");
  }
  void add_ops(CLI::App& options) {
    add_regex(options, "-t,--op_type_filter", request_.selection.op_pattern, "Only nodes whose ops match");
  }

  void add_tensor_commands() {
    Selection& selection = request_.selection;
    CLI::App& list = add("lt", "list_tensors", "List tensors with their health", list_tensors);
    list.add_option("-f,--tensor_filter", selection.filter, "has_inf_or_nan, has_nan, has_inf or unknown");
    add_names(list);
    add_regex(list, "-x,--filter_exclude_node_names", selection.excluded_pattern,
              "Leave out names that match");
    add_ops(list);
    list.add_option("--from", selection.first_number, "Begin at the tensor of this number");
    add_limit(list);

    CLI::App& print = add("pt", "print_tensor", "Print a tensor's values, or a slice of them", print_tensor);
    print.add_option("tensor", request_.subject, "NODE, NODE:SLOT or #NUMBER, and then any [SLICE]")
        ->required();
    print.add_option("-n,--number", request_.nth, "Which of its records: 0 is the first, and -1 the last");
    print.add_flag("-a,--all", request_.whole, "Do not abridge");
    print.footer("Example: pt dense/MatMul:0[2, -3:] -n 1");
    for (CLI::App* options : {&list, &print}) {
      add_step(*options);
      options->add_option("--run", selection.run, "Only this Session.run of a v1 dump, counted from 0");
      options->add_option("--debug-op", selection.debug_op, "Only this debug op's records");
    }
  }

  void add_node_commands() {
    CLI::App& list = add("ln", "list_nodes", "List nodes, with or without tensors", list_nodes);
    add_names(list);
    add_ops(list);
    add_limit(list);
    CLI::App& about = add("ni", "node_info", "Show a node's inputs, consumers and stack", node_info);
    CLI::App& inputs = add("li", "list_inputs", "Show a node's inputs as a tree", list_inputs);
    CLI::App& outputs = add("lo", "list_outputs", "Show a node's consumers as a tree", list_outputs);
    for (CLI::App* options : {&inputs, &outputs}) {
      // Callbacks run in this order, so a depth overrides -r.
      options->add_flag_callback(
          "-r,--recursive", [this] { request_.depth = kRecursiveDepth; }, "Go 20 levels deep");
      options->add_option("-d,--depth", request_.depth, "Go this many levels deep")
          ->check(CLI::Range(1, INT32_MAX).description(""));
      options->add_flag("-c,--control", request_.control, "Follow control edges too");
    }
    for (CLI::App* options : {&about, &inputs, &outputs}) {
      options->add_option("node", request_.subject, "NODE, or a tensor's #NUMBER for its node and step")
          ->required();
      add_step(*options);
      add_limit(*options);
    }
  }

  void add_source_commands() {
    CLI::App& list = add("ls", "list_source", "List the source files in which ops were born", list_source);
    add_regex(list, "-p,--path_filter", request_.path_pattern, "Only files whose paths match");
    CLI::App& print =
        add("ps", "print_source", "Print a source file with the ops born on each line", print_source);
    print.add_option("file", request_.subject, "Its path, or an end of it")->required();
    add_count(print, "-b,--line_begin", request_.first_line, "Begin at this line");
    add_count(print, "-m,--max_elements_per_line", request_.ops_per_line,
              "The most ops for a line: 10, or 0 for all");
    add_step(print);
    for (CLI::App* options : {&list, &print}) {
      add_names(*options);
      add_limit(*options);
    }
  }

  Request request_;
  std::vector<Verb> verbs_;
};

}  // namespace

bool interpret(Recording& recording, const std::string& line, Page& page) {
  std::istringstream text(line);
  std::string name;
  std::string words;
  if (!(text >> name)) return true;
  std::getline(text, words, '\0');
  return Grammar().run(recording, name, words, page);
}

}  // namespace whynan::inspect
