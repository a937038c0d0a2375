"""The use of LLVM that every architecture shares."""

import re
from collections.abc import Mapping
from typing import Any

from llvmlite import binding

from icosa.backends.codegen.host import LARGEST_FRAME


def host_architecture() -> str:
    """The first part of this process's triple. Under emulation that is not the machine's architecture."""
    return str(binding.get_process_triple()).partition("-")[0]


def target_machine(triple: str, cpu: str, options: Mapping[str, Any]) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(cpu, **options)


def optimised(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Parses LLVM IR, and runs only those passes that cannot turn shifts and adds into a multiply."""
    attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins" "no-jump-tables"="true"'
    attributes += f' "stack-probe-size"="{LARGEST_FRAME}"'
    module = binding.parse_assembly(re.sub(r"(?m)^(define .* nounwind)$", rf"\1 {attributes}", text))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_new_gvn_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=0)))
    return module
