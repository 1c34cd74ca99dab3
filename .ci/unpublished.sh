# Sourced by scripts that fetch payq as its users do. It serves the commits of this
# checkout under the module's URL, so they need not be published, and gives the go
# command an empty module cache, so that nothing fetched here outlives the script.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
readonly module=github.com/payq/payq

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet --bare "$repo" "$scratch/payq.git"
git -C "$scratch/payq.git" update-ref refs/heads/main "$(git -C "$repo" rev-parse HEAD)"
git -C "$scratch/payq.git" symbolic-ref HEAD refs/heads/main

# Other modules come from the usual cache where they can.
others="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
export GOMODCACHE=$scratch/modules GOWORK=off GOFLAGS="-modcacherw -trimpath" GONOSUMDB=$module

# from_git COMMAND... runs a command that gets payq from its git URL.
from_git() {
	GOPROXY=$others GONOPROXY=$module GIT_CONFIG_COUNT=1 \
		GIT_CONFIG_KEY_0="url.file://$scratch/payq.git.insteadOf" GIT_CONFIG_VALUE_0="https://$module" "$@"
}
