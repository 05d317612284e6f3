"""Servers that speak as vLLM's and SGLang's source says that they do, and as a plain one. transformers computes."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import transformers


class Refused(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class Plain:
    """Takes only text, names tokens by their text, and gives at most five."""

    folder: object
    config: dict = field(default_factory=dict)
    """These settings replace the checkpoint's."""
    template: str | None = None
    limit: int = 5
    routes: list = field(default_factory=list)
    owner = "someone"

    def __post_init__(self):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(self.folder, dtype=torch.bfloat16, **self.config)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        self.tokenizer.chat_template = self.template or self.tokenizer.chat_template

    def v1_models(self):
        context = self.model.config.max_position_embeddings
        return {"data": [{"id": "org/tiny", "owned_by": self.owner, "max_model_len": context}]}

    def v1_completions(self, prompt, logprobs=None, **_):
        if not isinstance(prompt, str) or (logprobs or 0) > self.limit > 0:
            raise Refused(400, "invalid request")
        ids = self.tokenizer.encode(prompt)
        top = {self.tokenizer.decode(token): value for token, value in self.top(self.scores(ids)[-1], logprobs or 0)}
        choice = {"finish_reason": "length", "logprobs": {"top_logprobs": [top]} if self.limit else None}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}

    def v1_chat_completions(self, **request):
        return {"usage": {"prompt_tokens": len(self.chat_ids(**request))}}

    def chat_ids(self, messages, tools=None, chat_template_kwargs=None, **_):
        for message in messages:
            if isinstance(message["content"], list):
                message["content"] = "\n".join(part["text"] for part in message["content"])
        options = {"tools": tools, "add_generation_prompt": True, "return_dict": False, **(chat_template_kwargs or {})}
        return self.tokenizer.apply_chat_template(messages, **options)

    @torch.no_grad()
    def scores(self, ids):
        return self.model(torch.tensor([ids])).logits[0].float().log_softmax(-1)

    def top(self, row, count):
        return list(zip(*(each.tolist() for each in reversed(row.topk(count))), strict=True))

    def greedy(self, ids, count):
        """Returns the prompt with its reply, and the prediction after each token but the last."""
        for _ in range(count):
            ids = [*ids, int((scores := self.scores(ids))[-1].argmax())]
        return ids, scores


@dataclass
class Tokenizing(Plain):
    stops: tuple = (2,)

    def tokenize(self, prompt=None, add_special_tokens=True, **chat):
        if prompt is None:
            return {"tokens": self.chat_ids(**chat)}
        return {"tokens": self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    def v1_completions(self, logit_bias, **_):
        reason = "stop" if int(*logit_bias) in self.stops else "length"
        return {"choices": [{"finish_reason": reason, "logprobs": None}], "usage": {"prompt_tokens": 1}}


@dataclass
class Vllm(Tokenizing):
    limit: int = 20
    owner = "vllm"

    def version(self):
        return {"version": "0.21.0"}

    def v1_completions(self, prompt, max_tokens, logprobs=None, echo=False, **request):
        if logprobs is None:
            return super().v1_completions(**request)
        if logprobs > self.limit:
            raise Refused(
                400, f"Requested sample logprobs of {logprobs}, which is greater than max allowed: {self.limit}"
            )
        assert request["return_tokens_as_token_ids"]
        ids, scores = self.greedy(prompt, max_tokens)
        # Each row starts with the token that does follow, whether or not that is among the likeliest.
        rows = [
            {f"token_id:{token}": value for token, value in [(then, float(row[then])), *self.top(row, logprobs)]}
            for then, row in zip(ids[1:], scores, strict=True)
        ]
        first = 0 if echo else len(prompt)
        given = {"tokens": [f"token_id:{token}" for token in ids[first:]], "top_logprobs": [None, *rows][first:]}
        return {"choices": [{"finish_reason": "length", "logprobs": given}], "usage": {"prompt_tokens": len(prompt)}}


@dataclass
class Sglang(Tokenizing):
    owner = "sglang"

    def server_info(self):
        return {"version": "0.5.12", "dtype": "auto"}

    def generate(self, input_ids, sampling_params, return_logprob, top_logprobs_num, logprob_start_len=-1):
        assert return_logprob
        (ids, scores), count = self.greedy(input_ids, sampling_params["max_new_tokens"]), len(input_ids)
        rows = [None, *([[value, token, None] for token, value in self.top(row, top_logprobs_num)] for row in scores)]
        details = {
            "prompt_tokens": count,
            "input_top_logprobs": rows[logprob_start_len:count] if logprob_start_len >= 0 else [None],
            "output_top_logprobs": rows[count:],
            "output_token_logprobs": [row[0] for row in rows[count:]],
        }
        return {"output_ids": ids[count:], "meta_info": details}


@contextmanager
def standing_in(server):
    """Yields the address at which each route is answered by the server's method of that name."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            server.routes.append(self.path)
            try:
                if not (method := getattr(server, self.path[1:].replace("/", "_"), None)):
                    raise Refused(404, "Not Found")
                status, answer = 200, method(**request)
            except Refused as refusal:
                status, answer = refusal.status, {"error": {"message": refusal.message, "code": refusal.status}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()
