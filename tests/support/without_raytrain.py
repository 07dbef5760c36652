"""Loads exports as their users would, and saves the logits and the text of each."""

import sys
from pathlib import Path

import torch
import transformers

sys.modules["raytrain"] = None
found = {}
for folder in sys.argv[2:]:
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    else:
        options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        asked = [{"role": "user", "content": sys.argv[1]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    else:
        prompt = tokenizer(sys.argv[1], return_tensors="pt")["input_ids"]
    written = model.generate(input_ids=prompt, max_new_tokens=20, do_sample=False)[0, prompt.size(1) :]
    text = tokenizer.decode(written, skip_special_tokens=True)
    found[folder] = {"prompt": prompt, "logits": model(prompt).logits.detach(), "text": text, "tokens": len(written)}
torch.save(found, "loaded.pt")
