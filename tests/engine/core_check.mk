# The builds of core_check.c that test_kernels.py runs. They need no Python, so CI makes them while pip installs.
CORE := src/trimtab/engine/core
OUT := .tools/core_check
OTHER := $(if $(filter aarch64 arm64,$(shell uname -m)),x86_64,aarch64)
STRICT := -O1 -ffp-contract=off -Wall -Wextra -Wno-unused-parameter -Werror
SANITIZERS := -fno-inline -fsanitize=address,undefined -fno-sanitize-recover=all

sanitized := cc $(SANITIZERS)
clang := clang
# SIMDe shifts into the sign.
emulated := cc -include tests/engine/emulated.h -mavx2 -mfma -mf16c -Wno-psabi $(SANITIZERS) -fno-sanitize=shift-base
cross-gcc := $(OTHER)-linux-gnu-gcc -static -fno-inline
cross-clang := clang --target=$(OTHER)-linux-gnu -static -fno-inline

all: $(addprefix $(OUT)/,sanitized clang cross-gcc cross-clang $(if $(filter aarch64,$(OTHER)),emulated))

$(OUT)/%: tests/engine/core_check.c tests/engine/core_check.mk tests/engine/emulated.h $(wildcard $(CORE)/*.[ch])
	mkdir -p $(OUT)
	$($*) $(STRICT) -I$(CORE) $(filter %.c,$^) -o $@ -lm -pthread
