name: smollm2-135m
type: f32
hub:
  repository: HuggingFaceTB/SmolLM2-135M
  revision: 93efa2f097d58c2a74874c7e644dbc9b0cee75a2
  licence: Apache-2.0
  files:
    README.md: d1ba68cae64a89b6b434b11526e6e2271ee5ffd2c914ec35ed515f9d84c6085c
    config.json: 1d556eab73b69c7f11f64c557a2f9c6f440bd4c6b89bb2584a6b498c92603843
    generation_config.json: 2056c988e990b0d13670f63f2f3b87b3b6d07edaf7a3416998ba27dab2d8a059
    model.safetensors: 80521b40281d6ce74e35c9282c22539e75aa0ac8578892b2a59955ef78d55da1
    special_tokens_map.json: e786b595b9a23148bf1630df78d9037a048ea671e48bfd3549a1e3c233742bb3
    tokenizer.json: 9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c
    tokenizer_config.json: 4bb9af56a342753d39374f4016a16574cab299fe088e896f425ce3c433f61424
