name: smollm2-360m-instruct
type: f32
hub:
  repository: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  licence: Apache-2.0
  files:
    README.md: 6b88794416ac9da8f254ebb0bec228967a2bdd0badf9a2853863928b25facd95
    config.json: 224f72354f10d617a359cc82ad15a3c96e866b9b2ffadb81997eeea9e88e22ee
    generation_config.json: 87b916edaaab66b3899b9d0dd0752727dff6666686da0504d89ae0a6e055a013
    model.safetensors: e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e
    special_tokens_map.json: 2b7379f3ae813529281a5c602bc5a11c1d4e0a99107aaa597fe936c1e813ca52
    tokenizer.json: 9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c
    tokenizer_config.json: 4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df
