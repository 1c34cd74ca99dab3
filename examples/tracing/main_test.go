package main

func Example() {
	main()
	// Output:
	// POST /payments
	//   send payments
	//     process payments (nack)
	//       call the provider
	//     process payments
	//       call the provider
}
