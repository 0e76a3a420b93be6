#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace whynan::inspect {

// Where commands print. Control characters are escaped on the way.
class Page {
 public:
  Page(std::FILE* stream, bool colour) : stream_(stream), colour_(colour) {}

  Page& add(std::string_view text, bool alarming = false);
  // Throws WriteError.
  void end_line();
  void line(std::string_view text) { add(text).end_line(); }

 private:
  std::FILE* stream_;
  bool colour_;
  std::string line_;
};

// Aligns its columns, and leaves out those that are empty. A long one is printed in parts, to hold few rows.
class Table {
 public:
  Table(Page& page, std::vector<std::string> headings) : page_(page), headings_(std::move(headings)) {}

  // `alarming` is for the last cell.
  void add(std::vector<std::string> cells, bool alarming = false);
  void flush();

 private:
  struct Row {
    std::vector<std::string> cells;
    bool alarming = false;
  };

  Page& page_;
  std::vector<std::string> headings_;
  std::vector<Row> rows_;
};

}  // namespace whynan::inspect
