#include "kernels/builder/cuda_syntax.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/base/text.h"
#include "kernels/builder/tokens.h"

namespace opbridge {
namespace {

constexpr const char* kEmulator = "::opbridge::emulator::";

struct Missing {
  std::string_view name;
  const char* what;
};

/// Names that the compiler's own message would not explain.
constexpr std::array kNotEmulated{
    Missing{"__activemask", "which lanes run in step"},
    Missing{"__cluster_dims__", "clusters of blocks"},
    Missing{"__managed__", "managed memory"},
    Missing{"cudaMallocManaged", "managed memory"},
    Missing{"cudaLaunchCooperativeKernel", "blocks that wait for each other"},
    Missing{"cooperative_groups", "cooperative groups"},
    Missing{"nvcuda", "tensor cores"},
    Missing{"cudaTextureObject_t", "textures"},
    Missing{"cudaSurfaceObject_t", "surfaces"},
    Missing{"cudaEvent_t", "events"},
    Missing{"cudaStreamCreate", "a module's own streams"},
    Missing{"cudaStreamCreateWithFlags", "a module's own streams"}};

bool is_any(const Token& token, std::initializer_list<std::string_view> texts) {
  return std::ranges::find(texts, token.text) != texts.end();
}

class SyntaxRewriter {
 public:
  explicit SyntaxRewriter(std::string_view text) : text_(text), tokens_(tokens_of(text)) {}

  std::string run() {
    for (At at = tokens_.data() + 1; !at->text.empty(); ++at) {
      if (*at == "__global__") rewrite_kernel(at);
      if (*at == "__shared__") rewrite_shared(at);
      if (*at == "__launch_bounds__") erase(at, partner(at + 1));
      if (is_triple(at, "<") && at[-1] != "operator") rewrite_launch(at);
      if (!at->is_system && at->is_word()) check_word(at);
    }
    return edited();
  }

 private:
  using At = const Token*;

  struct Edit {
    const char* begin;
    const char* end;
    std::string text;
  };

  template <class... Parts>
  [[noreturn]] static void fail(At at, const Parts&... parts) {
    refuse(at->file, ":", at->line, ": ", parts...);
  }

  template <class... Parts>
  [[noreturn]] static void refuse_feature(At at, const Parts&... parts) {
    fail(at, parts..., " is not emulated. Test it on a GPU, or give it a stand-in under ",
         "#ifdef OPBRIDGE_EMULATE.");
  }

  static const char* end_of(At at) { return at->text.data() + at->text.size(); }
  static bool is_triple(At at, std::string_view mark) {
    return at[0] == mark && at[1] == mark && at[2] == mark;
  }
  static int nesting(At at) { return is_any(*at, {"(", "[", "{"}) - is_any(*at, {")", "]", "}"}); }

  /// The bracket at the other end of this one. Any other token is its own.
  static At partner(At from) {
    const int direction = nesting(from);
    At at = from;
    for (int depth = direction; depth != 0; depth += nesting(at)) {
      if ((at += direction)->text.empty()) fail(from, "this '", from->text, "' has no partner.");
    }
    return at;
  }

  /// The first token from `from` on, outside any brackets that open there, which passes the test.
  template <class Test>
  static At find_outside(At from, const Test& test) {
    At at = from;
    for (; !test(at); at = partner(at) + 1) {
      if (at->text.empty() || nesting(at) < 0) fail(from, "what starts here does not end.");
    }
    return at;
  }

  static At start_of_statement(At at) {
    while (!is_any(at[-1], {";", "{", "}", ""})) --at;
    return at;
  }

  /// From the end of `name` or of `name<...>`, to the name.
  static At before_template_arguments(At last) {
    At at = last;
    for (int depth = 0; (depth += (*at == ">") - (*at == "<")) > 0 || *at == "<";) {
      if (at->text.empty() || nesting(at) > 0) fail(last, "this '>' has no partner.");
      at = partner(at) - 1;
      if (depth == 0) break;
    }
    return at;
  }

  void before(At at, std::string text) {
    edits_.push_back({at->text.data(), at->text.data(), std::move(text)});
  }
  void after(At at, std::string text) {
    edits_.push_back({end_of(at), end_of(at), std::move(text)});
  }
  void erase(At first, At last) {
    for (At at = first; at <= last; ++at) edits_.push_back({at->text.data(), end_of(at), " "});
  }

  /// On one line.
  static std::string copy_between(At open, At close) {
    std::string text;
    for (At at = open + 1; at < close; ++at) {
      (text += end_of(at - 1) == at->text.data() ? "" : " ") += at->text;
    }
    return text;
  }

  std::string edited() {
    std::ranges::stable_sort(edits_, {},
                             [](const Edit& edit) { return std::pair(edit.begin, edit.end); });
    std::string result;
    const char* done = text_.data();
    for (const Edit& edit : edits_) {
      if (edit.begin < done) continue;
      result.append(done, edit.begin).append(edit.text);
      done = edit.end;
    }
    return result.append(done, text_.data() + text_.size());
  }

  void rewrite_kernel(At keyword) {
    erase(keyword, keyword);
    const At body = find_outside(keyword, [](At at) { return is_any(*at, {"{", ";"}); });
    if (*body == ";") return;
    At parameters = nullptr;
    std::string bounds;
    for (At at = start_of_statement(keyword); at < body; at = partner(at) + 1) {
      if (*at != "(") continue;
      if (at[-1] == "__launch_bounds__") {
        bounds = copy_between(at, partner(at));
      } else if (!is_any(at[-1], {"__attribute__", "noexcept", "requires", "&", "|"})) {
        parameters = at;
      }
    }
    if (parameters == nullptr) fail(keyword, "only a function can be __global__.");
    check_parameters(parameters);
    // The emulator knows a kernel by its address, so it must have one and only one.
    before(keyword, "__attribute__((noipa)) ");
    after(body, concat(kEmulator, "launch([] { return ", kEmulator, "Kernel{\"",
                       before_template_arguments(parameters - 1)->text, "\", {__builtin_FILE(), ",
                       keyword->line, "}, __PRETTY_FUNCTION__}; }, ", kEmulator, "most_threads(",
                       bounds, "), [=]() mutable {"));
    before(partner(body), "});");
  }

  static void check_parameters(At open) {
    for (At at = open + 1; *at != ")"; at = partner(at) + 1) {
      const bool ends_type = is_any(at[1], {",", ")"}) || is_any(at[2], {",", ")"});
      if (*at == "&" && ends_type) {
        fail(at, "a kernel takes a reference, which would point into the host's memory. Take the ",
             "parameter by value.");
      }
    }
  }

  static bool is_name(At at) {
    return at->is_word() &&
           !is_any(*at, {"if", "for", "while", "else", "do", "return", "constexpr"});
  }

  /// From the end of something like `a::b<c>`, `table[i].k` or `(wide ? j : k)`, to its start.
  static At start_of_callee(At at) {
    for (;; --at) {
      at = partner(before_template_arguments(at));
      if (*at == "[" || (*at == "(" && (is_name(at - 1) || at[-1] == ">"))) continue;
      if (at[-1] == "template") --at;
      if (!is_any(at[-1], {"::", ".", "->"})) return at;
      --at;
      if (*at == "::" && !is_name(at - 1) && at[-1] != ">") return at;
    }
  }

  void rewrite_launch(At open) {
    const At close =
        find_outside(open + 3, [](At at) { return is_triple(at, ">") && at[3] == "("; });
    before(start_of_callee(open - 1),
           concat("(", kEmulator, "configure(", copy_between(open + 2, close), "), "));
    erase(open, close + 2);
    after(partner(close + 3), ")");
  }

  /// In each part between commas, the last word outside brackets that is no attribute.
  static std::vector<std::string_view> declared_names(At first, At end) {
    std::vector<std::string_view> names(1);
    int angles = 0;
    for (At at = first; at < end; at = partner(at) + 1) {
      angles += (*at == "<") - (*at == ">");
      if (angles > 0) continue;
      if (*at == "=") fail(at, "a __shared__ variable cannot have an initial value.");
      if (*at == ",") names.emplace_back();
      if (at->is_word() && at[1] != "(") names.back() = at->text;
    }
    return names;
  }

  void rewrite_shared(At keyword) {
    const At first = start_of_statement(keyword);
    const At end = find_outside(keyword, [](At at) { return *at == ";"; });
    const std::string type = concat("OpbridgeShared", keyword - tokens_.data());
    // An array of no stated size cannot be a struct's only member.
    before(first, concat("struct ", type, " { char opbridge_first; "));
    const char* maker = "static_shared";
    for (At at = first; at < end; at = partner(at) + 1) {
      if (is_any(*at, {"__shared__", "static", "extern"})) erase(at, at);
      if (*at == "extern") maker = "extern_shared";
    }
    std::string references = " };";
    for (const std::string_view name : declared_names(first, end)) {
      references +=
          concat(" static auto& ", name, " = ", kEmulator, maker, "<decltype(", type, "::", name,
                 ")>(\"", name, "\", __alignof__(", type, "::", name, "), [] {});");
    }
    after(end, references);
  }

  /// A prefetch changes no result, and neither does an empty statement.
  void drop_assembly(At keyword) {
    const At open = find_outside(keyword, [](At at) { return *at == "("; });
    std::string code;
    for (At at = open + 1; at->text.ends_with('"'); ++at) {
      code += at->text.substr(1, at->text.size() - 2);
    }
    code.erase(0, code.find_first_not_of(' '));
    const bool is_prefetch = code.starts_with("prefetch") && std::ranges::count(code, ';') <= 1;
    if (!code.empty() && !is_prefetch)
      refuse_feature(keyword, "inline PTX, ", in_quotes(code), ",");
    before(keyword, "void()");
    erase(keyword, partner(open));
  }

  void check_word(At at) {
    if (is_any(*at, {"asm", "__asm", "__asm__"})) drop_assembly(at);
    // The standard library uses this word within attributes, so it cannot be a macro.
    if (*at == "__noinline__" && !is_any(at[-1], {"(", ",", "::"})) erase(at, at);
    const auto missing = std::ranges::find(kNotEmulated, at->text, &Missing::name);
    if (missing != kNotEmulated.end()) refuse_feature(at, at->text, " (", missing->what, ")");
  }

  std::string_view text_;
  std::vector<Token> tokens_;
  std::vector<Edit> edits_;
};

}  // namespace

std::string without_cuda_syntax(std::string_view preprocessed) {
  return SyntaxRewriter(preprocessed).run();
}

}  // namespace opbridge
