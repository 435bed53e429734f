"""Knows the usual names of files that hold credentials. A private key is also known by its content."""

import re

_NAMES = re.compile(
    r"""(^|/)(
        \.(ssh|aws|azure|kube|gnupg|docker)(/.*)? | \.?(secrets|credentials)/(?!.*\.py$).*
      | [^/]*\.env | \.env[-_.](?!(example|sample|template|dist)$)[^/]* | \.envrc
      | [._]netrc | \.(pypirc|npmrc|pgpass|s3cfg|boto|htpasswd|git-credentials|vault-token)
      | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | [^/]*\.(pem|key|p12|pfx|ppk|keytab|tfvars)
      | \.[^/]*[-_]key | client_secret[^/]*\.json
      | \.?([^/]*[-_])?(credentials?|secrets?|api[-_]?keys?)(\.(json|ya?ml|toml|ini|cfg|txt|sh))?
      | \.?((hf|huggingface|github|access|api|auth)[-_])?token(\.(json|txt))?
      | (kaggle|auth)\.json | kubeconfig | rclone\.conf
    )$""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def is_credential(path: str) -> bool:
    return bool(_NAMES.search(path))
