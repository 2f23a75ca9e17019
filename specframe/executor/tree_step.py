"""A decode step that verifies trees. It ends with a commit, after which all else sees a chain."""

from dataclasses import dataclass, replace

from specframe.contract.step_data import Drafts
from specframe.executor.async_output import TreeOutput
from specframe.executor.device_step import DeviceStep, StepState
from specframe.layers.collectives import broadcast, from_rank_zero
from specframe.models.base import take_output_rows
from specframe.spec_decode.tree_buffers import TreeBuffers
from specframe.spec_decode.trees import DraftSize
from specframe_kernels import SamplingBatchInfo, TreeVerdict, Verdict, verify_tree
from specframe_kernels.decoder.indexing import take_elements, take_rows
from specframe_kernels.decoder.kv_commit import KVLayers, commit_kv
from specframe_kernels.decoder.token_table import gather_candidates
from specframe_kernels.tree.candidates import gather_tree_candidates
from specframe_kernels.tree.merging import MergedTrees, merge_proposals


@dataclass(frozen=True, kw_only=True)
class TreeResources:
    """What all tree steps share."""

    buffers: TreeBuffers
    target_kv: KVLayers
    kv_capacity: int  # the pool's size in tokens, which no request's KV indices may reach


@dataclass(kw_only=True)
class TreeStep(DeviceStep):
    """It has no prefill chunks: the runner launches those apart."""

    resources: TreeResources

    @property
    def _trees(self) -> MergedTrees:
        return self.resources.buffers.merged(self.shape.batch_size, self.shape.num_nodes)

    def _draft(self) -> Drafts:
        shape = self.shape
        proposals = self.resources.buffers.proposals(shape.batch_size, shape.num_nodes)
        self.spec.device_drafters.propose_trees(
            self._draft_backend(with_probs=False),
            DraftSize(num_nodes=shape.num_nodes, depth=shape.num_drafts),
            proposals,
        )
        broadcast(proposals, self.mapping)
        trees = self._trees
        merge_proposals(
            trees,
            proposals,
            table=self.batch.token_table,
            slots=self.decode_slots,
            vocab_size=self.batch.vocab_size,
            kv_capacity=self.resources.kv_capacity,
        )
        return Drafts(trees.tokens, parents=trees.parents)

    def _forward_and_verify(self, drafts: Drafts) -> StepState:
        batch = self.batch
        slots = self.decode_slots
        trees = self._trees
        query_len = self.shape.query_len
        with self._timing("target"):
            nodes = gather_tree_candidates(batch.token_table, slots, trees.tokens, trees.parents)
            model_output = self._forward(nodes.tokens, batch.tree_rows(nodes, query_len))
            logits = self.model.logits(model_output.hidden)

        with self._timing("verify"):
            tree_tokens = nodes.tokens.view(-1, query_len)
            tree_logits = logits.unflatten(0, (-1, query_len))
            sampling = SamplingBatchInfo(batch.sampling_pools, slots, self.shape.features)
            verdict = verify_tree(
                tree_logits,
                drafts=tree_tokens[:, 1:],
                parents=trees.parents,
                info=sampling,
                num_drafts=nodes.num_nodes,
                max_depth=self.shape.num_drafts,
            )
            verdict = self._from_rank_zero(verdict)

            # The commit: the accepted path's KV, rows and tokens move to where a chain's would be.
            commit_kv(
                self.resources.target_kv,
                page_table=batch.page_table,
                page_size=batch.page_size,
                slots=slots,
                base=nodes.root_positions,
                path=verdict.path,
                num_accepted=verdict.num_accepted,
            )
            chain = gather_candidates(
                batch.token_table, slots, verdict.tokens[:, :-1], batch.vocab_size
            )
            first_rows = batch.uniform_group(len(slots), query_len).starts[:-1, None]
            path_rows = (first_rows + verdict.path).flatten()
            logits = take_rows(logits, path_rows)
            output = self._commit(
                Verdict(verdict.tokens, verdict.num_accepted, verdict.failed),
                logits=self._decode_logits(logits),
                sampling=sampling,
                num_drafts=nodes.num_nodes,
            )
            outputs = (output._replace(tree=TreeOutput(trees.packed, verdict.path)),)
            if not self.spec.device_drafters.with_update:
                return StepState(outputs=outputs)
            _, rows = self._model_inputs(chain)
            tokens = take_elements(nodes.tokens, path_rows)
            path_output = take_output_rows(model_output, path_rows)
            outcome = self._outcome(tokens, rows, path_output, logits, outputs)
        outcome = replace(outcome, tree_tokens=tree_tokens, tree_logits=tree_logits)
        return StepState(outcome=outcome, outputs=outputs)

    def _from_rank_zero(self, verdict: TreeVerdict) -> TreeVerdict:
        fields = vars(verdict)
        tensors = from_rank_zero(list(fields.values()), self.mapping)
        return TreeVerdict(**dict(zip(fields, tensors, strict=True)))
