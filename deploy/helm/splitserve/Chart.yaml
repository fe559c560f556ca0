apiVersion: v2
name: splitserve
description: Serves DeepSeek-style models with prefill and decode apart
type: application
version: 0.1.0
appVersion: 0.1.0
