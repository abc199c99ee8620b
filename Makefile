# Every target builds .venv on first use. `make train` takes the variables that the README lists.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: train test test-engines lint bench bench-gpu ledger clean

# A variable given on the command line, as one quoted word. Those of the environment are ignored: names such as
# DATA and NODES mean other things there.
given = $(if $(filter command line,$(origin $1)),$(value $1))
quoted = '$(subst ','\'',$(call given,$1))'
option = $(if $(call given,$1),$2 $(call quoted,$1))
switch = $(if $(filter-out 0 no false,$(call given,$1)),$2)
unexport ARGS SCRIPT DATA ROLE

train: $(READY)
	@$(BIN)/sm-launch train --rehearse-by-default $(call option,SCRIPT) $(call option,INSTANCE,--instance) \
		$(call option,NODES,--nodes) $(call option,DATA,--data) $(call option,ROLE,--role) $(call option,BACKEND,--backend) \
		$(call switch,SMTC,--smtc) $(call switch,SPOT,--spot) $(call switch,COMPILE,--compile) $(call switch,YES,--yes) \
		$(call option,BUDGET,--budget) $(call option,ZERO,--zero) $(call option,PRESET,--preset) $(call given,ARGS)

# Many tests wait for a time-out or a scheduler, so it takes three workers to keep two cores busy.
test: $(READY)
	$(BIN)/pytest --ignore tests/engines --ignore tests/gpu -n 3 --dist worksteal

test-engines: $(READY)
	$(BIN)/pytest tests/engines -n 3 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	status=0; for name in launcher rehearsals training preparation saving quality forecasts; do \
		$(BIN)/python -m benchmarks.$$name || status=1; \
	done; exit $$status

# A GPU machine may have no network, so this builds nothing. It takes .venv if that is there, or else $(PYTHON).
bench-gpu:
	$(if $(call given,PYTHON),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON))) -m benchmarks.gpu $(call given,ARGS)

ledger: $(READY)
	"$$($(BIN)/python -c 'from tests.engines.environments import python_for; print(python_for("liger"))')" \
		-m benchmarks.ledger $(call given,ARGS)

clean:
	rm -rf $(VENV) .engines build dist *.egg-info

$(READY): setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 10) else "sm-launch needs Python 3.10 or later: make PYTHON=python3.11 ...")'
	@echo "Installing sm-launch and its tools into $(VENV); this happens once." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --constraint constraints.txt --editable '.[local,deepspeed,dev]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 30 $(VENV)/install.log >&2; exit 1; }
	@touch $@
