package history

import (
	"cmp"
	"maps"
	"slices"
)

// groups returns each group's accepted payments, in a deterministic order.
func (c *checker) groups() [][]*payment {
	byName := map[string][]*payment{}
	for _, p := range c.payments {
		if p.accept != nil && p.accept.Group != "" {
			byName[p.accept.Group] = append(byName[p.accept.Group], p)
		}
	}
	var groups [][]*payment
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		groups = append(groups, byName[name])
	}
	return groups
}

func (c *checker) checkGroups() {
	for _, members := range c.groups() {
		c.checkOneAtATime(members)
		c.checkNoPassing(members)
		c.checkClientOrder(members)
		c.checkHeldByDead(members)
		c.recordReadyHeads(members)
	}
}

// checkOneAtATime walks a group's deliveries by generation. That must agree with
// the clock, and pass to another payment only once the last one is finished.
func (c *checker) checkOneAtATime(members []*payment) {
	var leases []*lease
	for _, p := range members {
		leases = append(leases, p.leases...)
	}
	slices.SortFunc(leases, byGeneration)
	for i := 1; i < len(leases); i++ {
		first, second := leases[i-1].grant, leases[i].grant
		a, b := c.byID[first.ID], c.byID[second.ID]
		switch {
		case a == b:
		case first.Generation == second.Generation || second.End < first.Start:
			c.reportPair(Fencing, a, b, "the generation didn't rise within group %s", first.Group)
		case second.End < a.finishFrom || !a.lastReceiptIs(first.Receipt):
			c.reportPair(GroupOrder, a, b, "%s was delivered before %s, of the same group, was finished", b.id, a.id)
		}
	}
}

// checkNoPassing checks that no payment was delivered before one whose submit had
// returned before its own began.
func (c *checker) checkNoPassing(members []*payment) {
	var held spanIndex
	for _, p := range members {
		held.add(span{p.acceptedBy, p.finishFrom, p})
	}
	held.build()
	for _, p := range members {
		if ahead, ok := held.latestEnding(p.accept.Start); ok && ahead.of != p {
			c.checkStaysBehind(ahead.of, p)
		}
	}
}

// checkClientOrder does the same for the payments of one client. The items of a batch
// share their start and end, so only their position gives their order.
func (c *checker) checkClientOrder(members []*payment) {
	confirmed := slices.DeleteFunc(slices.Clone(members), func(p *payment) bool { return p.accept.Outcome != OK })
	slices.SortFunc(confirmed, func(a, b *payment) int { return cmp.Compare(a.position, b.position) })
	lastToFinish := map[[2]int32]*payment{}
	for _, p := range confirmed {
		client := [2]int32{p.accept.Process, p.accept.Client}
		ahead := lastToFinish[client]
		if ahead != nil && ahead.acceptedBy >= p.accept.Start {
			c.checkStaysBehind(ahead, p)
		}
		if ahead == nil || p.finishFrom > ahead.finishFrom {
			lastToFinish[client] = p
		}
	}
}

func (c *checker) checkStaysBehind(ahead, p *payment) {
	if len(p.leases) > 0 && p.leases[0].grant.End < ahead.finishFrom {
		c.reportPair(GroupOrder, ahead, p, "%s passed %s, which was submitted to the same group before it", p.id, ahead.id)
	}
}

// checkHeldByDead checks that a drained group has at most one dead payment, and that
// every blocked payment is behind it.
func (c *checker) checkHeldByDead(members []*payment) {
	var dead *payment
	for _, p := range members {
		if p.endedAs(Dead) {
			if dead != nil {
				c.reportPair(GroupOrder, dead, p, "group %s has two dead payments", p.accept.Group)
			}
			dead = p
		}
	}
	for _, p := range members {
		if p.endedAs(Blocked) && (dead == nil || p.acceptedBy < dead.accept.Start) {
			c.report(NothingLeft, p, "the payment is still blocked, with no dead payment ahead of it")
		}
	}
}
