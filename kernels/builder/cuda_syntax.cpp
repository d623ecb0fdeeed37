#include "kernels/builder/cuda_syntax.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/base/text.h"
#include "kernels/builder/token_edits.h"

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

template <class... Parts>
[[noreturn]] void refuse_feature(At at, const Parts&... parts) {
  refuse_at(at, concat(parts..., " is not emulated. Test it on a GPU, or give it a stand-in under ",
                       "#ifdef OPBRIDGE_EMULATE."));
}

bool is_triple(At at, std::string_view mark) {
  return at[0] == mark && at[1] == mark && at[2] == mark;
}

bool is_attribute(At word) {
  return is_any(*word, {"__attribute__", "alignas", "__launch_bounds__"});
}

class SyntaxRewriter {
 public:
  explicit SyntaxRewriter(std::string_view text) : text_(text), tokens_(tokens_of(text)) {}

  std::string run() {
    for (At at = tokens_.data() + 1; !at->text.empty(); ++at) {
      if (*at == "__global__") rewrite_kernel(at);
      if (*at == "__shared__") rewrite_shared(at);
      if (is_any(*at, {"__device__", "__constant__"})) rewrite_global(at);
      if (*at == "__launch_bounds__") edits_.erase(at, partner(at + 1));
      if (is_triple(at, "<") && at[-1] != "operator") rewrite_launch(at);
      if (!at->is_system && at->is_word()) check_word(at);
    }
    return edits_.applied_to(text_);
  }

 private:
  void rewrite_kernel(At keyword) {
    edits_.erase(keyword, keyword);
    const At body = find_outside(keyword, {"{", ";"});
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
    if (parameters == nullptr) refuse_at(keyword, "only a function can be __global__.");
    check_parameters(parameters);
    // The emulator knows a kernel by its address, so it must have one and only one.
    edits_.insert_before(keyword, "__attribute__((noipa)) ");
    // Asked to clear the padding after an array of structs, g++ 12 clears a part of the array.
    edits_.insert_after(body,
                        "[[gnu::uninitialized]] const auto opbridge_thread = [=]() mutable {");
    edits_.insert_before(
        partner(body),
        concat("}; ", kEmulator, "launch([] { return ", kEmulator, "Kernel{\"",
               before_template_arguments(parameters - 1)->text, "\", {__builtin_FILE(), ",
               keyword->line, "}, __PRETTY_FUNCTION__}; }, ", kEmulator, "most_threads(", bounds,
               "), opbridge_thread);"));
  }

  static void check_parameters(At open) {
    for (At at = open + 1; *at != ")"; at = partner(at) + 1) {
      const bool ends_type = is_any(at[1], {",", ")"}) || is_any(at[2], {",", ")"});
      if (*at == "&" && ends_type) {
        refuse_at(at,
                  "a kernel takes a reference, which would point into the host's memory. Take the "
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
    At close = find_outside(open + 3, {">"});
    while (!is_triple(close, ">") || close[3] != "(") close = find_outside(close + 1, {">"});
    edits_.insert_before(start_of_callee(open - 1), concat("(", kEmulator, "configure(",
                                                           copy_between(open + 2, close), "), "));
    edits_.erase(open, close + 2);
    edits_.insert_after(partner(close + 3), ")");
  }

  /// In each part between commas, the last word outside brackets that is no attribute or value.
  static std::vector<At> declared_names(At first, At end) {
    std::vector<At> names{first};
    int angles = 0;
    for (At at = first; at < end; at = partner(at) + 1) {
      if (*at == "=" && angles == 0) at = find_outside(at, {",", ";"});
      angles += (*at == "<") - (*at == ">");
      if (angles > 0) continue;
      if (*at == ",") names.push_back(at);
      if (at->is_word() && at[1] != "(") names.back() = at;
    }
    return names;
  }

  static bool declares_a_variable(At keyword) {
    if (keyword[-1] == "]" && keyword[-2] != "]") return false;  // A lambda.
    bool is_in_a_type = false;
    for (At at = keyword;; at = partner(at) + 1) {
      is_in_a_type |= *at == "<";
      if (is_any(*at, {"operator", ")", "]", "}", ""}) || (*at == "(" && !is_attribute(at - 1)))
        return false;
      if (is_any(*at, {";", "{"}) || (*at == "=" && !is_in_a_type)) return true;
    }
  }

  /// The variable that is written keeps only the first value, and its name goes to a reference to
  /// the emulator's copy. A constant stays as it is, since it may be needed at compile time.
  void rewrite_global(At keyword) {
    edits_.erase(keyword, keyword);
    if (!declares_a_variable(keyword) || is_any(keyword[1], {"__device__", "__constant__"})) return;
    const At first = start_of_statement(keyword);
    const At end = find_outside(keyword, {";"});
    const std::vector<At> names = declared_names(first, end);
    const auto has = [&](std::string_view word) {
      return std::find(first, names[0] + 2, word) != names[0] + 2;
    };
    if (has("__shared__") || has("constexpr")) return;
    if (has("const") && (has("template") || (!has("[") && !has("*")))) return;
    if (has("template"))
      refuse_feature(keyword, "a variable template that is not const, ", names[0]->text, ",");
    if (has("extern"))
      refuse_feature(keyword, "a variable that files share, ", names[0]->text, ",");
    if (!has("static")) edits_.insert_before(first, "static ");
    for (const At name : names) {
      edits_.insert_after(name, "_opbridge_first");
      edits_.insert_after(end, concat(" static auto& ", name->text, " = ", kEmulator,
                                      "global_variable(\"", name->text, "\", ", name->text,
                                      "_opbridge_first, ", has("__constant__"), ", [] {});"));
      keep_declared_type(name);
    }
  }

  void rewrite_shared(At keyword) {
    const At end = find_outside(keyword, {";"});
    if (find_outside(keyword, {"=", ";"}) != end) {
      refuse_at(keyword, "a __shared__ variable cannot have an initial value.");
    }
    At first = keyword;
    while (first > start_of_statement(keyword) && first[-1] != ":") --first;  // After a label.
    const std::string type = concat("OpbridgeShared", keyword - tokens_.data());
    // An array of no stated size cannot be a struct's only member.
    edits_.insert_before(first, concat("struct ", type, " { char opbridge_first; "));
    const char* maker = "static_shared";
    for (At at = first; at < end; at = partner(at) + 1) {
      if (is_any(*at, {"__shared__", "static", "extern"})) edits_.erase(at, at);
      if (*at == "extern") maker = "extern_shared";
    }
    std::string references = " };";
    for (const At declared : declared_names(first, end)) {
      const std::string_view name = declared->text;
      references +=
          concat(" static auto& ", name, " = ", kEmulator, maker, "<decltype(", type, "::", name,
                 ")>(\"", name, "\", __alignof__(", type, "::", name, "), [] {});");
      keep_declared_type(declared);
    }
    edits_.insert_after(end, references);
  }

  /// The name now belongs to a reference, which `decltype` would show.
  void keep_declared_type(At name) {
    int depth = 0;
    bool has_left_scope = false;
    for (At at = name + 1; !at->text.empty(); ++at) {
      depth += (*at == "{") - (*at == "}");
      has_left_scope |= depth < 0;
      if (at->is_system || *at != name->text || at[1] != ")") continue;
      At open = at - 1;
      while (*open == "::") open -= open[-1].is_word() ? 2 : 1;
      const bool is_in_scope = !has_left_scope || open != at - 1;
      if (!is_in_scope || open[-1] != "decltype" || open[-3] == "forward") continue;
      edits_.insert_before(open - 1, " ::std::remove_reference_t<");
      edits_.insert_after(at + 1, "> ");
    }
  }

  /// A prefetch changes no result, and neither does an empty statement.
  void drop_assembly(At keyword) {
    const At open = find_outside(keyword, {"("});
    std::string code;
    for (At at = open + 1; at->text.ends_with('"'); ++at) {
      code += at->text.substr(1, at->text.size() - 2);
    }
    code.erase(0, code.find_first_not_of(' '));
    const bool is_prefetch = code.starts_with("prefetch") && std::ranges::count(code, ';') <= 1;
    if (!code.empty() && !is_prefetch)
      refuse_feature(keyword, "inline PTX, ", in_quotes(code), ",");
    edits_.insert_before(keyword, "void()");
    edits_.erase(keyword, partner(open));
  }

  void check_word(At at) {
    if (is_any(*at, {"asm", "__asm", "__asm__"})) drop_assembly(at);
    // The standard library uses this word within attributes, so it cannot be a macro.
    if (*at == "__noinline__" && !is_any(at[-1], {"(", ",", "::"})) {
      edits_.insert_before(at, "__attribute__((");
      edits_.insert_after(at, "))");
    }
    const auto missing = std::ranges::find(kNotEmulated, at->text, &Missing::name);
    if (missing != kNotEmulated.end()) refuse_feature(at, at->text, " (", missing->what, ")");
  }

  std::string_view text_;
  std::vector<Token> tokens_;
  TokenEdits edits_;
};

}  // namespace

std::string without_cuda_syntax(std::string_view preprocessed) {
  return SyntaxRewriter(preprocessed).run();
}

}  // namespace opbridge
