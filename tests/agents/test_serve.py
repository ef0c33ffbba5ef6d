"""`rlexp serve`, from the command line."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoTokenizer

import rlexp
from tests import oracle
from tests.agents.stage import ASKED
from tests.commands import command, small, train


@pytest.mark.slow
def test_a_run_is_served_with_its_trained_weights_until_it_is_stopped(model_folder, tmp_path):
    train(tmp_path / "run", *small(model_folder(), "adapter=lora", "train.lr=0.1", "eval.every=0"))
    words = AutoTokenizer.from_pretrained(model_folder())
    ids = words.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]

    def greedy(folder):
        options = {"max_new_tokens": 12, "eos_token_id": [0, 2], "suppress_tokens": range(77, 83)}
        sampled = oracle.stock_model(folder).generate(torch.tensor([ids]), **options)
        return words.decode(sampled[0, len(ids) :], skip_special_tokens=True)

    trained = greedy(rlexp.export_model(tmp_path / "run", tmp_path / "export"))
    arguments = command("serve", f"model.name={tmp_path / 'run'}", "--port", 0)
    options = {"env": os.environ | {"RLEXP_API_KEY": "mine"}, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, text=True, **options) as server:
        try:
            url = re.search(r"at (\S+),", next(each for each in server.stdout if "Serving" in each))
            client = openai.OpenAI(base_url=url[1], api_key="mine")

            def ask(**settings):
                reply = client.chat.completions.create(model="any", messages=ASKED, **settings)
                return reply.choices[0].message.content

            with ThreadPoolExecutor(8) as threads:
                hot = threads.map(
                    lambda seed: ask(seed=seed % 4, temperature=9, max_tokens=12), range(8)
                )
                assert ask(temperature=0, max_tokens=12) == trained != greedy(model_folder())
            assert len(set(hot)) == 4
            assert len({ask(temperature=9, max_tokens=12) for _ in range(4)}) > 2
            with pytest.raises(openai.BadRequestError, match="presence_penalty"):
                ask(presence_penalty=1)
            with pytest.raises(openai.AuthenticationError):
                client.copy(api_key="other").models.list()
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
