#include "graph/codegen/cpu/cpu_terms.h"

#include <algorithm>
#include <bit>

#include "graph/ir/match.h"
#include "graph/runtime/plan.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Form = CpuSchedule::Form;

std::string cast(DType dtype, const std::string& value) {
  return concat("cast<", dtype == DType::kBool ? "bool" : memory_type(dtype), ">(", value, ")");
}

std::string constant(DType dtype, std::int64_t lanes, const std::string& number) {
  return concat("constant<", memory_type(register_type(dtype)), ", ", lanes, ">(", number, ")");
}

}  // namespace

void CpuTerms::begin_vector(int sweep, bool is_tail) {
  sweep_ = sweep;
  is_tail_ = is_tail;
  in_vector_.clear();
}

std::string CpuTerms::row_name(char letter, TermId term) const {
  return concat(letter, term, schedule_.is_tiled ? "[slot]" : "");
}

std::string CpuTerms::vector_type(DType dtype) const {
  return concat("Vec<", memory_type(register_type(dtype)), ", ", schedule_.lanes, ">");
}

std::string CpuTerms::count() const { return is_tail_ ? "count" : concat(schedule_.lanes); }

std::string CpuTerms::index(const Index& index) {
  return sizes_.index(index, [&](TermId term) { return scalar(term) + "[0]"; });
}

std::string CpuTerms::address(const Fused::Access& access) {
  return sizes_.address(access, [&](TermId term) { return scalar(term) + "[0]"; });
}

std::string CpuTerms::vector(TermId term) {
  if (schedule_.sweeps.variations[term] == Sweeps::Variation::kByRow) return row_name('r', term);
  const auto held = schedule_.held.find(term);
  const bool is_held = held != schedule_.held.end();
  if (is_held && held->second < sweep_) return concat("held", term, "[slot]");
  std::string name = concat("t", term);
  if (!in_vector_.insert(term).second) return name;
  const std::string value = compute(term);
  code_.line("const auto ", name, " = ", value, ";");
  if (is_held) code_.line("held", term, "[slot] = ", name, ";");
  return name;
}

std::string CpuTerms::compute(TermId id) {
  using enum Fused::Term::Kind;
  const Fused::Term& term = fused_.terms[id];
  const std::int64_t lanes = schedule_.lanes;
  if (schedule_.forms[id] == Form::kScalar) return constant(term.dtype, lanes, scalar(id) + "[0]");
  if (schedule_.forms[id] == Form::kEachLane) return by_lanes(id);
  if (term.kind == kDot) return dot(term);
  if (term.kind == kLoad) {
    return guarded(term, load(address(term.accesses[0]), term.accesses[0].index.strides.back()));
  }
  if (term.kind == kReduce) {
    return schedule_.is_tiled ? row_name('a', id) + ".lanes()"
                              : concat("splat<", lanes, ">(a", id, ".total())");
  }
  if (term.kind == kIndex && term.indices[0].strides.back() != 0) {
    const std::string first = index(term.indices[0]);
    return concat("ramp(", constant(term.dtype, lanes, first), ", ",
                  sizes_.size(term.indices[0].strides.back()), ")");
  }
  if (term.kind == kChoose && !schedule_.is_steady(term.inputs[0])) {
    const std::string test = cast(register_type(term.dtype), vector(term.inputs[0]));
    const std::string yes = vector(term.inputs[1]);
    return concat(test, " != 0 ? ", yes, " : ", vector(term.inputs[2]));
  }
  return arithmetic(id, lanes, concat("t", id), [&](TermId input) { return vector(input); }, code_);
}

std::string CpuTerms::arithmetic(TermId id, std::int64_t lanes, const std::string& name,
                                 const std::function<std::string(TermId)>& input, Code& code) {
  using enum Fused::Term::Kind;
  const Fused::Term& term = fused_.terms[id];
  const auto number = [&](const Fused::Term& of) {
    return of.kind == kReal ? literal(std::bit_cast<double>(of.real)) : index(of.indices[0]);
  };
  if (term.kind == kReal || term.kind == kIndex) return constant(term.dtype, lanes, number(term));
  // A number is converted before it becomes a vector, which might be wider than a register.
  if (term.kind == kCast && fused_.terms[term.inputs[0]].is_number()) {
    const Fused::Term& from = fused_.terms[term.inputs[0]];
    return cast(term.dtype, constant(term.dtype, lanes,
                                     number(from) + (term.dtype == DType::kBool ? " != 0" : "")));
  }
  std::vector<std::string> inputs;
  for (const TermId each : term.inputs) {
    inputs.push_back(term.kind == kChoose && inputs.empty() ? scalar(each) : input(each));
  }
  if (term.kind == kCast) return cast(term.dtype, inputs[0]);
  if (term.kind == kChoose) return concat(inputs[0], " ? ", inputs[1], " : ", inputs[2]);
  if (term.kind == kDivisor) {
    code.line("if (has_zero(", inputs[0], ", ", lanes == 1 ? "1" : count(),
              ")) return job.divided_by_zero();");
    return inputs[0];
  }
  const auto in_compute = [&](double value) {
    return constant(term.compute, lanes, literal(value));
  };
  return cast(term.dtype, formula_text(*term.formula, inputs, in_compute, name, code));
}

std::string CpuTerms::scalar(TermId term) {
  std::string name = concat("s", term);
  const bool is_uniform = schedule_.is_uniform(term);
  if (in_head_.contains(term) || !(is_uniform ? in_head_ : in_lane_).insert(term).second)
    return name;
  Code& code = is_uniform ? head_ : code_;
  const std::string value = scalar_value(term, code);
  code.line("const auto ", name, " = ", value, ";");
  return name;
}

std::string CpuTerms::scalar_value(TermId id, Code& code) {
  using enum Fused::Term::Kind;
  using Check = Fused::Term::Check;
  const Fused::Term& term = fused_.terms[id];
  if (term.kind == kLoad)
    return guarded(term, concat("broadcast<1>(", address(term.accesses[0]), ")"));
  if (term.kind == kTest) {
    std::vector<std::string> bounds;
    for (const Index& bound : term.indices) bounds.push_back(index(bound) + " >= 0");
    return join(bounds, " && ");
  }
  if (term.kind != kPosition) {
    return arithmetic(id, 1, concat("s", id), [&](TermId input) { return scalar(input); }, code);
  }
  const std::string given = scalar(term.inputs[0]) + "[0]";
  const std::string extent = sizes_.size(term.size);
  const std::string place =
      term.check == Check::kFromEitherEnd ? concat("wrapped(", given, ", ", extent, ")") : given;
  code.line("if (is_outside(", place, ", ", extent, ")) return job.bad_index(", given, ", ", extent,
            ", ", term.check == Check::kGather ? 1 : kIndexErrorStatus, ");");
  return constant(DType::kInt64, 1, place);
}

std::string CpuTerms::guarded(const Fused::Term& load, const std::string& value) {
  std::vector<std::string> tests;
  for (const TermId test : load.inputs) tests.push_back(scalar(test));
  return zero_unless(tests, value);
}

void CpuTerms::in_lane(const std::string& opening, const std::function<void()>& write) {
  code_.line(opening, " {\nconst long at = i", schedule_.inner, " + lane;\nconst long i",
             schedule_.inner, " = at;");
  write();
  code_.line("}");
  in_lane_.clear();
}

std::string CpuTerms::by_lanes(TermId id) {
  const Fused::Term& term = fused_.terms[id];
  std::string name = concat("lanes", id);
  code_.line(vector_type(term.dtype), " ", name, "{};");
  if (term.kind == Fused::Term::Kind::kLoad && schedule_.never_leaps(term.accesses[0].index) &&
      std::ranges::all_of(term.inputs, [&](TermId test) { return schedule_.is_steady(test); })) {
    const std::string ends = concat("ends", id);
    code_.line("decltype(+p", term.accesses[0].tensor, ") ", ends, "[2];");
    for (const int end : {0, 1}) {
      in_lane(concat("if (const long lane = ", end, " * (", count(), " - 1); true)"), [&] {
        const std::string place = address(term.accesses[0]);
        code_.line(ends, "[", end, "] = ", place, ";");
      });
    }
    const std::string whole = guarded(term, load(ends + "[0]", 1));
    code_.line("if (", ends, "[1] - ", ends, "[0] == ", count(), " - 1) ", name, " = ", whole,
               "; else");
  }
  in_lane(concat("for (long lane = 0; lane < ", count(), "; ++lane)"), [&] {
    const std::string value = scalar(id);
    code_.line(name, "[lane] = ", value, term.kind == Fused::Term::Kind::kTest ? ";" : "[0];");
  });
  return name;
}

std::string CpuTerms::load(const std::string& from, const Size& stride) {
  const std::int64_t lanes = schedule_.lanes;
  const char* end = is_tail_ ? ", count)" : ")";
  if (stride == 0) return concat("broadcast<", lanes, ">(", from, ")");
  if (stride == 1) return concat("read<", lanes, ">(", from, end);
  if (stride == -1 && !is_tail_)
    return concat("reversed(read<", lanes, ">(", from, " - ", lanes - 1, "))");
  return concat("read_strided<", lanes, ">(", from, ", ", sizes_.size(stride), end);
}

void CpuTerms::store(const std::vector<const Fused::Store*>& stores) {
  std::vector<std::string> values;
  for (const Fused::Store* each : stores) values.push_back(vector(each->term));
  // The positions of an update are loaded as it is stored, so it goes first.
  for (const bool are_updates : {true, false}) {
    for (std::size_t at = 0; at < stores.size(); ++at) {
      if (stores[at]->access.index.terms.empty() != are_updates) store(*stores[at], values[at]);
    }
  }
}

void CpuTerms::store(const Fused::Store& store, std::string value) {
  if (!schedule_.sweeps.is_strided(store.access.index)) {
    return in_lane(concat("for (long lane = 0; lane < ", count(), "; ++lane)"), [&] {
      const std::string place = address(store.access);
      code_.line("write_lane(", place, ", ", value, ", lane);");
    });
  }
  std::string place = address(store.access);
  const Size& stride = store.access.index.strides.back();
  if (store.block_stride) {
    place += " + block * " + sizes_.size(*store.block_stride);
    value = concat("starts_block ? ", value, " : ", load(place, stride), " + ", value);
  }
  if (stride == 1) return code_.line("write(", place, ", ", value, is_tail_ ? ", count);" : ");");
  const bool is_of_row = sweep_ < 0 && !schedule_.is_tiled;
  code_.line("write_strided(", place, ", ", value, ", ", sizes_.size(stride), ", ",
             is_of_row ? "1" : count(), ");");
}

std::string CpuTerms::dot(const Fused::Term& term) {
  // One factor is the same in every lane, unless the lanes run along a batch.
  const std::size_t shared = term.accesses[0].index.strides.back() == 0 ? 0 : 1;
  const std::size_t own = 1 - shared;
  const std::int64_t lanes = schedule_.lanes;
  const std::string x = address(term.accesses[shared]);
  const std::string y = address(term.accesses[own]);
  const Size& x_lane = term.accesses[shared].index.strides.back();
  const Size& y_lane = term.accesses[own].index.strides.back();
  const std::string end = concat(sizes_.size(y_lane), ", ", term.size, ", ", count(), ")");
  const std::string x_step = sizes_.size(term.steps[shared]);
  const std::string y_step = sizes_.size(term.steps[own]);
  if (x_lane != 0) {
    return concat("dot_lanes<", lanes, ">(", x, ", ", x_step, ", ", sizes_.size(x_lane), ", ", y,
                  ", ", y_step, ", ", end);
  }
  if (term.steps[0] == 1 && term.steps[1] == 1) {
    const bool reads_ahead = y_lane == term.size && (term.size * fused_.domain.back()).typical() >
                                                        CpuSchedule::kCachedElements;
    return concat("dot_rows<", lanes, ", ", !is_tail_, ", ", reads_ahead, ">(", x, ", ", y, ", ",
                  end);
  }
  return concat("dot_columns<", lanes, ", ", y_lane == 1, ">(", x, ", ", x_step, ", ", y, ", ",
                y_step, ", ", end);
}

void CpuTerms::add_cuts_to_head() {
  for (const TermId test : schedule_.cutting_tests) {
    std::vector<std::string> bounds;
    for (const Index& bound : fused_.terms[test].indices) {
      const std::string value = index(bound);
      bounds.push_back(concat("holds_until(", value, ", ", sizes_.size(bound.strides.back()), ", i",
                              schedule_.inner, ", stop)"));
    }
    head_.line("const bool s", test, " = ", join(bounds, " && "), ";");
    in_head_.insert(test);
  }
}

std::string CpuTerms::take_head() {
  in_head_.clear();
  return head_.take();
}

std::string CpuTerms::reducer(TermId id) const {
  const Fused::Term& term = fused_.terms[id];
  if (term.reduction == Reduction::kSum) {
    // Three sums keep the adders busy by themselves, and would run out of registers.
    const bool has_two_chains =
        !schedule_.is_tiled && term.dtype == DType::kFloat32 &&
        schedule_.sweeps.reductions(fused_, schedule_.sweeps.levels[id] - 1).size() < 3;
    return concat(has_two_chains ? "RowSum<" : "Sum<", vector_type(term.dtype), ">{}");
  }
  return concat("Folded<Fold::", name_of(term.reduction), ", ", vector_type(term.dtype), ">{",
                constant(term.dtype, schedule_.lanes, identity_of(term, literal)), "}");
}

}  // namespace opbridge
